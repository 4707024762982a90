"""Plain values, and the cutting of runs into boxes."""

import argparse
import collections
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lockstep
from lockstep.checkpoint.parts import Region, block

VALUES = [
    *(None, True, 2**200, -0.0, 0.1, math.inf, -math.inf, math.nan, 1 + 2j, "naïve \ud800"),
    *(b"\x00\xff", bytearray(b"a"), (), (1, [2, (3,)]), {3}, frozenset({(1, 2)}), range(1, 9, 2)),
    {1: "int", "1": "str", (1,): "tuple", None: {"tuple": [1]}},
    collections.Counter({30: 1, 80: 2}),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.deque([1.5], maxlen=3),
    argparse.Namespace(lr=0.1, data=Path("a/b")),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), np.dtype(">i4")),
    *(np.float64(0.1), np.float32("nan"), np.bool_(True), np.str_("a"), np.datetime64("2020-02")),
    *(np.arange(6).reshape(2, 3).T, np.array(1.5), np.empty((0, 2)), np.array(["ab", "c"])),
    *(torch.tensor(3), torch.empty(0, 2), torch.arange(24).view(2, 3, 4).permute(2, 0, 1)[::2]),
    *(torch.tensor([1j]).conj(), torch.ones(1).expand(3), torch.eye(2).to_sparse()),
    torch.ones(2).to(torch.float8_e4m3fn),
    {1: torch.zeros(1), "1": torch.ones(1)},
]


def test_plain_values_come_back_with_their_types(tmp_path):
    lockstep.save(tmp_path, {"values": VALUES, "version": torch.__version__})
    loaded = lockstep.load(tmp_path, {"values": None, "version": None})
    assert loaded["version"] == str(torch.__version__)
    for found, value in zip(loaded["values"], VALUES, strict=True):
        assert type(found) is type(value) and repr(found) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        np.array([None]),
        collections.namedtuple("Point", "x")(1),
        collections.defaultdict(lambda: 1),
        torch.empty(1, device="meta"),
    ],
)
def test_other_values_are_refused_by_name_before_anything_is_written(tmp_path, value):
    with pytest.raises(lockstep.CheckpointError, match=r"'config/(value/)?hooks/0'"):
        lockstep.save(tmp_path / "run", {"config": {"hooks": [value]}})
    assert not os.listdir(tmp_path)


def test_generators_are_filled_in_place(tmp_path):
    def draw():
        a, b, c, d = generators
        return torch.rand((), generator=a).item(), b.random(), c.random(), d.random()

    generators = [
        torch.Generator(),
        random.Random(),
        np.random.default_rng(),
        np.random.RandomState(),
    ]
    lockstep.save(tmp_path, {"generators": generators})
    expected = draw()
    lockstep.load(tmp_path, {"generators": generators})
    assert draw() == expected


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 40), st.data())
def test_boxes_tile_any_run_of_any_memory_order(shape, most, data):
    order = data.draw(st.permutations(range(len(shape))))
    memory = torch.arange(math.prod(shape))
    tensor = memory.view(shape).permute(order)
    start, stop = sorted(data.draw(st.integers(0, len(memory))) for _ in range(2))
    region, covered = Region.of(tensor), []
    for box in region.boxes(range(start, stop), most):
        values = block(tensor, box.offsets, box.sizes)
        assert values.numel() <= most
        assert torch.equal(values, region.shaped(box, memory[box.run.start : box.run.stop]))
        covered += box.run
    assert covered == list(range(start, stop))


def test_tensors_that_train_are_filled_in_place_wherever_they_are(tmp_path):
    def build(value):
        params = [torch.nn.Parameter(torch.full((2,), value)) for _ in range(2)]
        alpha = torch.tensor(value, requires_grad=True)
        state = {"alpha": alpha, "nest": {"list": params[:1], "pair": (params[1], value)}}
        return state, [alpha, *params]

    lockstep.save(tmp_path / "run", build(1.0)[0])
    state, tensors = build(0.0)
    state = lockstep.load(tmp_path / "run", state)
    assert all((tensor == 1).all() for tensor in tensors)
    assert state["alpha"] is tensors[0]
    assert state["nest"]["list"][0] is tensors[1]
    assert state["nest"]["pair"][1] == 1
    with pytest.raises(lockstep.CheckpointError, match="nest/list/1"):
        lockstep.load(tmp_path / "run", {"nest": {"list": tensors[1:]}})
