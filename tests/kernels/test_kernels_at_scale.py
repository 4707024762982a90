"""Sizes that Triton's interpreter is too slow for."""

import pytest
import torch

from lockstep import kernels
from lockstep.kernels import AdamPlan, Hyper, StepInputs, make_pieces

HYPER = Hyper(0.01, 0.9, 0.99, 1e-8, 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bits_do_not_depend_on_threads_or_tiles(device, dtype):
    weight, grad = torch.randn(2, 1_300_003, device=device).to(dtype)

    def results(threads, cuts):
        torch.set_num_threads(threads)
        grads = grad.tensor_split(cuts)
        pieces = make_pieces(weight.clone().tensor_split(cuts), [0] * len(grads), checksummed=True)
        kernels.reset_checksums(pieces)
        for _ in range(2):
            AdamPlan(pieces).run(grads, StepInputs([HYPER], torch.tensor(0.3, device=device)))
        assert not kernels.checksum_mismatches(pieces).any()
        master = torch.cat([piece.read_master() for piece in pieces])
        return master, kernels.binned_squares(grads).sum(0), kernels.squared_norms([grad])

    threads = torch.get_num_threads()
    try:
        one, three = results(1, []), results(3, [128 * 1001, 128 * 7001])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, one, three))
    assert one[2].item() == pytest.approx(grad.double().square().sum().item(), rel=1e-7)
    reference = torch.nn.Parameter(weight.float())
    reference.grad = grad.float() * 0.3
    adamw = torch.optim.AdamW([reference], 0.01, (0.9, 0.99), weight_decay=0.1)
    adamw.step()
    adamw.step()
    torch.testing.assert_close(one[0], reference.detach(), rtol=1e-6, atol=1e-7)


@pytest.mark.gpu
def test_a_tensor_beyond_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    size = 2**31 + 5000
    weight = torch.ones(size, dtype=torch.bfloat16, device="cuda")
    grad = torch.ones_like(weight)
    before = kernels.digest([grad])
    grad[-1] = -3
    assert kernels.digest([grad]) != before
    assert kernels.digest([grad]) == kernels.digest([grad] + [grad[:1]] * 16)[0]
    assert kernels.squared_norms([grad]).item() == size + 8
    assert kernels.sum_bins(kernels.binned_squares([grad])).item() == size + 8

    pieces = make_pieces([weight], [0], checksummed=True)
    kernels.reset_checksums(pieces)
    AdamPlan(pieces).run([grad], StepInputs([HYPER._replace(lr=0.5, weight_decay=0)]))
    assert [x.item() for x in weight[:-1].aminmax()] == [0.5, 0.5]
    assert weight[-1] == 1.5
    assert not kernels.checksum_mismatches(pieces).any()
    del pieces, weight, grad
    torch.cuda.empty_cache()
