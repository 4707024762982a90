import random
from unittest import mock

import pytest
import torch
import xxhash

from lockstep.kernels import backend, digest, part_digests
from lockstep.kernels.hashing import _sum_words_aten, digest_aten
from lockstep.record import digests


def mix(x):
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        x = (x ^ x >> 32) * multiplier % 2**64
    return x ^ x >> 32


def defined_digest(data):
    """The GPU digest from its definition, in Python integers."""
    words = [int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8)]
    terms = (mix((word + i * 0x9E3779B97F4A7C15) % 2**64) for i, word in enumerate(words, 1))
    return (mix(len(data)) + sum(terms)) % 2**64


def test_follows_its_definition_at_any_length_and_alignment(device):
    data = random.Random(0).randbytes(70_000)
    memory = torch.tensor(list(data), dtype=torch.uint8, device=device)
    parts = [slice(a, a + n) for a in (0, 1, 8) for n in (0, 1, 8, 17, 4099)]
    parts += [slice(0, 32768), slice(16, None), slice(3, 33_000)]
    plain_cpu = device.type == "cpu" and not backend.uses_triton(device)
    oracle = xxhash.xxh3_64_intdigest if plain_cpu else defined_digest
    # Up to 16 tensors are described in the kernel's arguments, and more in a table.
    for some in (parts, parts[-17:], parts[-16:], parts[:16], parts[::-4], parts[:1]):
        got = digest([memory[part] for part in some])
        assert (got.device, got.dtype) == (device, torch.int64)
        assert [value % 2**64 for value in got.tolist()] == [oracle(data[part]) for part in some]
    for part in parts:
        assert digest_aten(memory[part], chunk=4096).item() % 2**64 == defined_digest(data[part])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128, torch.int8])
def test_sees_a_flipped_bit_in_just_that_tensor(device, dtype):
    tensors = [torch.ones(n, dtype=dtype, device=device) for n in (3, 1000)]
    before = digest(tensors)
    rng = random.Random(1)
    for _ in range(4):
        victim = rng.randrange(2)
        raw = tensors[victim].view(torch.uint8)
        where, bit = rng.randrange(len(raw)), 1 << rng.randrange(8)
        raw[where] ^= bit
        assert (digest(tensors) != before).tolist() == [victim == 0, victim == 1]
        raw[where] ^= bit


def test_depends_on_position_and_length(device):
    ramp = torch.arange(768.0, device=device)
    swapped = ramp.clone()
    swapped[[2, 3, 4, 5]] = ramp[[4, 5, 2, 3]]  # Whole 64-bit words.
    zeros = torch.zeros_like(ramp)
    cases = [ramp, swapped, zeros, zeros[:-1], zeros + 1, -zeros]
    assert len(set(digest(cases).tolist())) == len(cases)


def test_reads_dense_tensors_in_memory_order_and_others_in_logical_order(device):
    x = torch.randn(6, 4, device=device)
    x[0, 0] = torch.nan
    got = digest([torch.nn.Parameter(x.t()), x[:, ::2], x[:1].expand(3, 4), x[1, 1]])
    assert got.equal(digest([x.clone(), x[:, ::2].clone(), x[:1].repeat(3, 1), x[1, 1:2]]))
    assert digest([]).shape == (0,)


@pytest.mark.parametrize("count", [1, 17])
def test_follows_a_tensor_to_new_memory(device, count):
    old, new = torch.zeros(9, device=device), torch.ones(9, device=device)
    assert (digest([old] * count) != digest([new] * count)).all()


@pytest.mark.parametrize("count", [1, 17])
def test_refuses_tensors_that_it_cannot_read(device, count):
    real, meta = torch.ones(4, device=device), torch.ones(4, device="meta")
    with pytest.raises(ValueError, match="one device"):
        digest([real] * count + [meta])
    real.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        digest([real] * count)


@pytest.mark.gpu
def test_a_few_tensors_of_new_sizes_need_no_upload():
    memory = torch.randint(256, (70_000,), dtype=torch.uint8, device="cuda")
    # The first launch is reused, so Triton must not have specialized it on a size or an address.
    parts = [memory[:1], memory[:16], memory[3:20], memory[:32768], memory[1:]]
    with mock.patch.object(backend, "upload", side_effect=AssertionError):
        assert [digest([part]).item() for part in parts] == [digest_aten(p).item() for p in parts]


def test_digests_of_parts_add_up_to_that_of_the_whole(device):
    data = random.Random(0).randbytes(200_003)
    memory = torch.tensor(list(data), dtype=torch.uint8, device=device)
    expected = (defined_digest(data) - mix(len(data))) % 2**64
    for cuts in ([0], [0, 8], [0, 256, 256, 40_008, 199_936]):
        parts = memory.tensor_split(cuts[1:])
        assert sum(part_digests(parts, cuts).tolist()) % 2**64 == expected
        in_aten = [_sum_words_aten(*pair, chunk=4096) for pair in zip(parts, cuts, strict=True)]
        assert sum(in_aten).item() % 2**64 == expected


def test_a_records_digests_share_blocks_without_mixing(device):
    tensors = [torch.randn(n, device=device) for n in range(30)]
    origins = tuple(range(0, 240, 8))
    with mock.patch.object(digests, "_BLOCK", 24):
        digests._zeros_on.cache_clear()
        # Each kernel gets rows that Triton might specialize on, such as 0, 1 and 16.
        counts = [1, 15, 3, 17, 1, 1, 18, 30, 2]
        whole = [digests.Digests(tensors[-n:]) for n in counts]
        parts = [digests.Digests(tensors[-n:], origins[-n:]) for n in counts]
        copy = digests.HostCopy(vector for each in whole + parts for vector in each.vectors)
    digests._zeros_on.cache_clear()
    of_whole, of_parts = digest(tensors).tolist(), part_digests(tensors, origins).tolist()
    assert [each.get(copy).tolist() for each in whole] == [of_whole[-n:] for n in counts]
    assert [each.get(copy).tolist() for each in parts] == [of_parts[-n:] for n in counts]
