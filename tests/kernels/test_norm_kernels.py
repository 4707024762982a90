import math

import pytest
import torch

from lockstep.kernels import GRANULE, binned_squares, squared_norms, sum_bins


def through_bins(tensors):
    return sum_bins(binned_squares(tensors))


both = pytest.mark.parametrize("squares", [squared_norms, through_bins])


@both
def test_matches_fp64(device, squares):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
    tensors = [torch.randn(n, dtype=d, device=device) for n in (0, 1, 8321) for d in dtypes]
    grid = torch.randn(30, 40, device=device)
    tensors += [grid.t(), grid[:, ::3], grid[0, 0], grid * 1e-15, grid * 1e15, grid * 0]
    tensors.append(torch.full((300,), 60000.0, dtype=torch.float16, device=device))
    exact = torch.stack([t.to(torch.complex128).abs().square().sum() for t in tensors])
    torch.testing.assert_close(squares(tensors), exact, rtol=5e-7, atol=0)
    assert squares([]).shape == (0,)
    assert squares(tensors[:1]).tolist() == [0]


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_is_not_finite_only_where_an_element_is_not(device, squares, dtype):
    tensors = list(torch.ones(3, 300, dtype=dtype, device=device))
    tensors[0][299], tensors[2][5] = -math.inf, math.nan
    first, second, third = squares(tensors).tolist()
    assert (first, second) == (math.inf, pytest.approx(300))
    assert math.isnan(third)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bits_do_not_depend_on_alignment_or_cuts(device, dtype):
    size = 20_000
    x = (torch.randn(size) * torch.logspace(-6, 3, size)).to(device, dtype)
    shifted = torch.cat([x[:1], x])[1:]
    assert squared_norms([x]).equal(squared_norms([shifted]))
    whole = binned_squares([x])[0]
    for cuts in ([1], [3, 4, 70], [64, size // GRANULE]):
        parts = shifted.tensor_split([cut * GRANULE for cut in cuts])
        assert binned_squares(parts).sum(0).equal(whole)
