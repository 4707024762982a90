import pytest
import torch

from lockstep.kernels import (
    Matrix,
    MuonHyper,
    MuonPlan,
    StepInputs,
    checksum_mismatches,
    flat,
    make_pieces,
    muon,
    reset_checksums,
    verify_checksums,
)

PLAIN = MuonHyper(0.02, 0.95, 0.1, 1e-7, 3.4445, -4.775, 2.0315, 5, True, None)
# Some take several tiles, and 8 does not divide all their sides.
SHAPES = [(1, 1), (7, 3), (16, 24), (130, 130), (264, 136)]


def matrices_for(weights, checksummed=False):
    runs = list(map(flat, weights))
    pieces = make_pieces(runs, [0] * len(runs), checksummed, ("momentum_buffer",))
    reset_checksums(pieces)
    pairs = zip(pieces, weights, strict=True)
    return [Matrix(piece, tuple(w.shape), not w.is_contiguous()) for piece, w in pairs]


def drawn(shapes, device, dtype=torch.float32):
    """Each shape by rows, and by columns."""
    by_rows = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    return by_rows + [torch.randn(shape[::-1], device=device).to(dtype).T for shape in shapes]


def everything(matrices):
    pieces = [matrix.piece for matrix in matrices]
    return [t.clone() for p in pieces for t in (p.weight, p.read_master(), *p.moments.values())]


def by_singular_values(x, h):
    """What the iteration does, in exact arithmetic."""
    u, s, vt = torch.linalg.svd(x.double().cpu(), full_matrices=False)
    s = s / s.norm().clamp(min=h.eps)
    for _ in range(h.ns_steps):
        s = h.a * s + h.b * s**3 + h.c * s**5
    return (u * s @ vt).to(x.device)


@pytest.mark.parametrize(
    ("dtype", "h"),
    [
        (torch.float32, PLAIN),
        (torch.bfloat16, PLAIN._replace(nesterov=False, momentum=0.3, ns_steps=2)),
        (torch.float16, PLAIN._replace(adjust_lr_fn="match_rms_adamw", ns_steps=1, eps=50.0)),
        (torch.float64, PLAIN._replace(a=1.5, b=-0.5, c=0, ns_steps=3)),
    ],
)
def test_follows_torch(device, dtype, h):
    weights = drawn(SHAPES, device, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    theirs = [w.to(wide, copy=True) for w in weights]
    options = h.momentum, h.nesterov, (h.a, h.b, h.c), h.eps, h.ns_steps, h.adjust_lr_fn
    optimizer = torch.optim.Muon(theirs, h.lr, h.weight_decay, *options)
    starts, matrices = [w.clone() for w in theirs], matrices_for(weights)
    plan = MuonPlan(matrices)
    for _ in range(2):
        grads = [torch.randn_like(w) for w in weights]
        plan.run(list(map(flat, grads)), StepInputs([h], torch.tensor(0.5, device=device)))
        for weight, grad in zip(theirs, grads, strict=True):
            weight.grad = grad.to(wide) / 2
        optimizer.step()
    for (piece, shape, _), weight, start in zip(matrices, theirs, starts, strict=True):
        momentum = flat(optimizer.state[weight]["momentum_buffer"])
        torch.testing.assert_close(piece.moments["momentum_buffer"], momentum)
        # Sums in another order flip some of the iteration's roundings to bf16.
        error = (piece.read_master() - flat(weight)).norm() / (weight - start).norm()
        assert error < 0.02, shape
        assert piece.master is None or torch.equal(piece.weight, piece.master.to(dtype))


def test_singular_values_go_where_the_polynomial_takes_them(device):
    shapes = [(1024, 4096), (2304, 1280), (1152, 1152)] if device.type == "cuda" else [(40, 130)]
    grads = drawn(shapes, device)
    weights = list(map(torch.zeros_like, grads))
    h = PLAIN._replace(lr=1.0, momentum=0.0)
    MuonPlan(matrices_for(weights)).run(list(map(flat, grads)), StepInputs([h]))
    for weight, grad in zip(weights, grads, strict=True):
        wanted = -(max(1, len(grad) / len(grad.T)) ** 0.5) * by_singular_values(grad, h)
        assert (weight - wanted).norm() < 0.04 * wanted.norm()


def test_no_bit_depends_on_the_other_matrices_or_on_alignment(device, monkeypatch):
    weights, h = drawn([(16, 24), (136, 8)], device, torch.bfloat16), PLAIN._replace(ns_steps=2)
    grads = [flat(torch.randn_like(w)) for w in weights]
    together, apart = (matrices_for([w.clone() for w in weights]) for _ in range(2))
    MuonPlan(together).run(grads, StepInputs([h]))
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", 1)
    plan = MuonPlan(apart)
    for present in ({0, 3}, {1}, set(), {2}):
        shifted = [torch.cat([g[:1], g])[1:] if i in present else None for i, g in enumerate(grads)]
        plan.run(shifted, StepInputs([h]))
    torch.testing.assert_close(everything(apart), everything(together), rtol=0, atol=0)


def test_a_skipped_step_changes_nothing_and_a_zero_gradient_only_decays(device):
    weights = drawn([(5, 9)], device, torch.float16)
    matrices, h = matrices_for(weights, checksummed=True), PLAIN._replace(ns_steps=1)
    plan, starts = MuonPlan(matrices), [flat(w).float() for w in weights]
    plan.run([torch.zeros_like(flat(w)) for w in weights], StepInputs([h]))
    for matrix, start in zip(matrices, starts, strict=True):
        assert torch.equal(matrix.piece.read_master(), start * (1 - h.lr * h.weight_decay))
    before = everything(matrices)
    nan, skip = torch.tensor(torch.nan, device=device), torch.tensor(True, device=device)
    plan.run([torch.full_like(flat(w), torch.inf) for w in weights], StepInputs([h], nan, skip))
    torch.testing.assert_close(everything(matrices), before, rtol=0, atol=0)
    assert not checksum_mismatches([matrix.piece for matrix in matrices]).any()


@pytest.mark.parametrize("shape", [(5, 9), (72, 8)])
def test_an_edited_weight_wins_and_damaged_state_shows(device, shape):
    weights = drawn([shape] * 2, device, torch.bfloat16) + drawn([shape], device)
    matrices, h = matrices_for(weights, checksummed=True), PLAIN._replace(ns_steps=0)
    plan, grads = MuonPlan(matrices), [torch.randn_like(flat(w)) for w in weights]
    pieces = [matrix.piece for matrix in matrices]
    plan.run(grads, StepInputs([h]))
    weights[0].fill_(3)
    pieces[1].master.view(torch.int32)[2] ^= 1
    for index in (2, 5):
        pieces[index].moments["momentum_buffer"].view(torch.int32)[-1] ^= 1
    for skip in (False, True, False):
        plan.run(grads, StepInputs([h._replace(lr=0.0)], None, torch.tensor(skip, device=device)))
        assert checksum_mismatches(pieces).nonzero().flatten().tolist() == [1, 2, 5]
    assert pieces[0].read_master().eq(3).all()
    verify_checksums(pieces)
    assert checksum_mismatches(pieces).sum() == 3
