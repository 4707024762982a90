import math

import pytest
import torch

from lockstep.kernels import (
    AdamPlan,
    Hyper,
    StepInputs,
    checksum_mismatches,
    make_pieces,
    reset_checksums,
)

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALVES]
PLAIN = Hyper(0.01, 0.9, 0.99, 1e-8, 0.1)
STILL = Hyper(0.0, 0.9, 0.99, 1e-8, 0.0)


def pieces_for(weights, checksummed=False):
    pieces = make_pieces(weights, [0] * len(weights), checksummed)
    reset_checksums(pieces)
    return pieces


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).clone()


def everything(piece):
    tensors = piece.weight, piece.read_master(), piece.exp_avg, piece.exp_avg_sq, piece.step
    return torch.cat([bits(tensor) for tensor in tensors])


def textbook(w, grads, h):
    m = v = 0
    for t, g in enumerate(grads, 1):
        g = -g if h.maximize else g
        if h.decoupled:
            w = w * (1 - h.lr * h.weight_decay)
        else:
            g = g + h.weight_decay * w
        m = h.beta1 * m + (1 - h.beta1) * g
        v = h.beta2 * v + (1 - h.beta2) * g * g
        c1, c2 = (1 - h.beta1**t, 1 - h.beta2**t) if h.bias_correction else (1, 1)
        w = w - h.lr * (m / c1) / ((v / c2).sqrt() + h.eps)
    return w, m, v


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_follows_the_formula_in_every_mode(device, dtype):
    groups = [
        PLAIN,
        PLAIN._replace(decoupled=False, eps=0.1),
        PLAIN._replace(bias_correction=False, maximize=True),
        PLAIN._replace(beta1=0.0, beta2=0.0, eps=0.01),
    ]
    weights = [torch.randn(n, device=device).to(dtype) for n in (600, 33, 1, 16)]
    starts = [w.to(torch.float64, copy=True) for w in weights]
    pieces = make_pieces(weights, range(4))
    plan = AdamPlan(pieces)
    history = [[torch.randn_like(w) for w in weights] for _ in range(3)]
    for grads in history:
        grads[1] = torch.randn(33, device=device)  # fp32, whatever the weight is.
        before = [g.clone() for g in grads]
        plan.run(grads, StepInputs(groups, multiplier=torch.tensor(0.25, device=device)))
        assert all(map(torch.equal, grads, before))
    for i, piece in enumerate(pieces):
        expected = textbook(starts[i], [grads[i].double() / 4 for grads in history], groups[i])
        for got, want in zip(
            (piece.read_master(), piece.exp_avg, piece.exp_avg_sq), expected, strict=True
        ):
            torch.testing.assert_close(got.double(), want, rtol=1e-6, atol=5e-8)
        assert piece.step == 3


def test_skips_pieces_without_a_gradient_and_steps_with_the_flag(device):
    pieces = pieces_for([torch.randn(n, device=device).bfloat16() for n in (20, 20, 0)])
    plan = AdamPlan(pieces)
    grads = [torch.randn_like(piece.weight) for piece in pieces]
    before = [everything(piece) for piece in pieces]
    flag = torch.tensor(True, device=device)
    plan.run([g * math.inf for g in grads], StepInputs([PLAIN], skip=flag))
    assert all(map(torch.equal, map(everything, pieces), before))
    plan.run([None, *grads[1:]], StepInputs([PLAIN], skip=~flag))
    assert everything(pieces[0]).equal(before[0])
    assert [piece.step.item() for piece in pieces] == [0, 1, 1]
    with pytest.raises(ValueError, match="19 gradients for 20"):
        plan.run([grads[0][1:], None, None], StepInputs([PLAIN]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_borders_or_alignment(device, dtype):
    weight, *grads = torch.randn(3, 4416 + 7, device=device).to(dtype)

    def stepped(cuts, offset):
        def parts(x):
            return torch.cat([x[:offset], x])[offset:].tensor_split(cuts)

        pieces = pieces_for(parts(weight))
        for grad in grads:
            scale = torch.tensor(0.3, dtype=torch.float64, device=device)
            AdamPlan(pieces).run(parts(grad), StepInputs([PLAIN], scale))
        return torch.cat(
            [torch.stack([p.read_master(), p.exp_avg, p.exp_avg_sq]) for p in pieces], 1
        )

    whole = stepped([], 0)
    assert stepped([128, 4224], 0).equal(whole)
    assert stepped([4352], 1).equal(whole)


def awkward_masters(dtype, device):
    """Ties of both parities and their neighbours, at every scale, and the ends of the range."""
    halves = torch.randint(-(2**15), 2**15, (150,), dtype=torch.int16)
    halves = torch.cat([halves, torch.tensor([0, 1, 2, 254, 255, 256, 257, 1023]).short()])
    ties = ((halves.view(dtype).double() + (halves + 1).view(dtype).double()) / 2).float()
    near = [(ties.view(torch.int32) + shift).view(torch.float32) for shift in (-1, 0, 1)]
    ends = torch.tensor([0.0, 1e-44, 1e-30, 65519.0, 65520.0, 1e6, 3.4e38, math.inf])
    values = torch.cat([*near, ends, -ends])
    return values[~values.isnan()].to(device)


@pytest.mark.parametrize("dtype", HALVES)
def test_masters_keep_all_32_bits_through_a_step(device, dtype):
    masters = awkward_masters(dtype, device)
    (piece,) = pieces_for([torch.ones_like(masters, dtype=dtype)])
    piece.write_master(masters)
    piece.weight.copy_(masters)  # The weights may be loaded after the masters.
    assert bits(piece.read_master()).equal(bits(masters))
    AdamPlan([piece]).run([torch.zeros_like(masters)], StepInputs([STILL]))
    assert bits(piece.read_master()).equal(bits(masters))
    assert bits(piece.weight).equal(bits(masters.to(dtype)))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_kernel_stores_ties_and_tiny_values_itself(device, dtype):
    # With these settings and a zero weight, a step leaves exactly -g behind.
    exact = Hyper(2.0**100, 0.0, 0.0, 2.0**100, 0.0)
    masters = awkward_masters(dtype, device)
    masters = masters[(masters.abs() < 1e7) & (masters.abs() > 1e-35)]
    (piece,) = pieces_for([torch.zeros_like(masters, dtype=dtype)])
    AdamPlan([piece]).run([-masters], StepInputs([exact]))
    assert piece.read_master().equal(masters)
    assert piece.weight.equal(masters.to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("edit", [0.0, -0.0, 0.5, -3.0, math.inf])
def test_an_edited_weight_wins_over_its_master(device, dtype, edit):
    masters = awkward_masters(dtype, device)
    (piece,) = pieces_for([masters.to(dtype)])
    piece.write_master(masters)
    piece.weight.fill_(edit)
    assert (piece.read_master().to(dtype) == edit).all()
    AdamPlan([piece]).run([torch.zeros_like(masters)], StepInputs([STILL]))
    assert (piece.weight == edit).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_nan_gradient_reaches_the_weight(device, dtype):
    (piece,) = pieces_for([torch.ones(2, dtype=dtype, device=device)])
    AdamPlan([piece]).run([torch.tensor([math.nan, 1], device=device)], StepInputs([PLAIN]))
    assert piece.weight.isnan().tolist() == piece.read_master().isnan().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_breaks_only_when_state_changes_between_steps(device, dtype):
    fields = ["step", "exp_avg", "exp_avg_sq"] + ["master"] * (dtype in HALVES)
    sizes = [37] * len(fields) + [4200, 0]
    pieces = pieces_for([torch.randn(n, device=device).to(dtype) for n in sizes], checksummed=True)
    plan = AdamPlan(pieces)
    grads = [torch.randn_like(piece.weight) for piece in pieces]

    def broken_after_step(grads=grads, skip=False):
        plan.run(grads, StepInputs([PLAIN], skip=torch.tensor(skip, device=device)))
        return checksum_mismatches(pieces).tolist()

    assert not any(broken_after_step([None, *grads[1:]]))
    pieces[1].weight.zero_()  # Weights are the user's to edit.
    assert not any(broken_after_step(skip=True))
    for piece, field in zip(pieces, fields, strict=False):
        getattr(piece, field).view(-1)[-1:].view(torch.uint8)[0] ^= 1
    for _ in range(2):
        assert broken_after_step() == [True] * len(fields) + [False, False]
    reset_checksums(pieces)
    assert not any(broken_after_step())


@pytest.mark.parametrize("dtype", HALVES)
def test_a_master_is_read_back_whole_from_any_part(device, dtype):
    exact = (torch.randn(5000) * 2.0 ** torch.randint(-26, 14, (5000,))).to(device)
    exact[:2] = torch.tensor([1 + 2**-8, 1 + 2**-11])  # Ties.
    (piece,) = pieces_for([exact.to(dtype)])
    piece.write_master(exact)
    for part in (slice(None), slice(1, 4099), slice(7, 7)):
        assert torch.equal(piece.read_master(part), exact[part])
