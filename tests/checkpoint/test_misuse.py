"""Shared paths, paths that are none, values that cannot come back, and models that have changed."""

import concurrent.futures
import copy
import functools
import itertools
import json
import os
import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import lockstep
from checkpoint.common import OPTIMIZERS, assert_equal, build, snapshot, train
from checkpoint.test_faults import before_disk_calls, number_in, numbered
from lockstep import CheckpointError, save
from lockstep.checkpoint import files, manifest
from lockstep.errors import forget_notices
from lockstep.testing import on_ranks


@pytest.fixture
def notices(caplog):
    forget_notices()
    return caplog


@pytest.mark.parametrize("before", [None, 1])
def test_another_job_may_save_at_any_moment_of_ours(tmp_path, before):
    def other_job():
        if threading.current_thread() is threading.main_thread() and next(calls) == moment:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(save, path, numbered(3)).result()

    outcomes = set()
    for moment in range(30):
        path, calls = tmp_path / str(moment) / "run", itertools.count()
        if before:
            lockstep.save(path, numbered(before))
        try:
            with before_disk_calls(other_job):
                save(path, numbered(2))
        except CheckpointError as error:
            assert "another job" in str(error) and number_in(path) == 3
        outcomes.add(number_in(path))
        lockstep.save(path, numbered(4))
        assert os.listdir(path.parent) == ["run"] and len(os.listdir(path)) == 2
    assert outcomes == {2, 3}


@pytest.mark.parametrize(("moment", "found"), [("before its files are open", 2), ("after", 1)])
def test_a_load_is_whole_though_a_save_replaces_the_checkpoint(
    tmp_path, monkeypatch, moment, found
):
    def with_a_save(*args):
        monkeypatch.undo()
        opened = moment == "after" and files.DataFiles(*args)
        lockstep.save(tmp_path, numbered(2))
        return opened or files.DataFiles(*args)

    lockstep.save(tmp_path, numbered(1))
    monkeypatch.setattr("lockstep.checkpoint.storage.DataFiles", with_a_save)
    assert [number_in(tmp_path), number_in(tmp_path)] == [found, 2]


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (lockstep.save, lockstep.load, lockstep.Checkpointer):
        with pytest.raises(CheckpointError, match=r"is a URL.*Mount"):
            call(url, {})
    assert not os.listdir()


def test_a_tilde_is_home_and_a_checkpoint_in_a_folder_of_that_name_is_not_missed(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    lockstep.save("~/run", numbered(1))
    assert os.listdir() == ["home"] and number_in("~/run") == 1
    os.rename("home", "~")
    with pytest.raises(CheckpointError, match="Move it"):
        number_in("~/run")


def rewrite(path, change):
    body = json.loads((path / manifest.NAME).read_bytes())["body"]
    change(body)
    (path / manifest.NAME).write_bytes(manifest.render(body))


@pytest.mark.parametrize(
    "form",
    [
        {"numpy.scalar": ["|O", "3f" * 8]},
        {"numpy.scalar": ["O,f8", "3f" * 16]},
        {"numpy.array": ["O", [1], "value"]},
        {"numpy.dtype": "O"},
        {"class": "os.system"},
    ],
)
def test_a_value_that_we_would_not_have_written_is_an_error(tmp_path, form):
    lockstep.save(tmp_path, {"best": torch.ones(8, dtype=torch.uint8)})
    rewrite(tmp_path, lambda body: body["entries"]["best"]["values"].update(value=[{"is": form}]))
    with pytest.raises(CheckpointError):
        lockstep.load(tmp_path, {"best": None})


@pytest.mark.parametrize("change", [{"dtype": "quint8"}, {"shape": [9]}, {"chunks": []}])
def test_so_is_such_a_tensor(tmp_path, change):
    lockstep.save(tmp_path, {"best": torch.ones(8, dtype=torch.uint8)})
    rewrite(tmp_path, lambda body: body["tensors"][0].update(change))
    with pytest.raises(CheckpointError, match=manifest.NAME):
        lockstep.load(tmp_path, {"best": None})


def test_a_newer_format_is_not_overwritten(tmp_path):
    lockstep.save(tmp_path, numbered(1))
    (tmp_path / manifest.NAME).write_text('{"version": 2, "format": "lockstep-checkpoint"}')
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(CheckpointError, match="version 2"):
        lockstep.save(tmp_path, numbered(2))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("nest", [lambda x: {"k": x}, lambda x: [x], lambda x: (x,), deque])
def test_values_may_be_nested_100_deep(tmp_path, nest):
    value = functools.reduce(
        lambda inner, _: nest([inner] if nest is deque else inner), range(100), 1
    )
    lockstep.save(tmp_path, {"value": value})
    (circle := []).extend([circle, circle])
    for deeper in ([value], circle, SimpleNamespace(state_dict=lambda: [value])):
        with pytest.raises(CheckpointError, match="nested more than 100 deep"):
            lockstep.save(tmp_path, {"value": deeper})
    assert lockstep.load(tmp_path, {"value": None}) == {"value": value}


def test_a_live_state_dict_as_a_placeholder_draws_a_notice_and_a_copy_does_not(tmp_path, notices):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    lockstep.save(tmp_path, {"model": model.state_dict(), "adam": optimizer.state_dict()})
    lockstep.load(tmp_path, {"model": copy.deepcopy(model.state_dict()), "adam": None})
    assert not notices.text
    lockstep.load(tmp_path, {"model": dict(model.state_dict()), "adam": optimizer.state_dict()})
    assert "'model' is a state dict" in notices.text and "'adam' is a state dict" in notices.text


@pytest.mark.parametrize("as_dict", [False, True])
def test_weights_that_are_not_finite_are_saved_with_a_notice(tmp_path, notices, as_dict):
    model = nn.Linear(2, 2).half()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model.weight.data = torch.full((2, 2), -1e30)
    lockstep.save(tmp_path, {"model": model.state_dict() if as_dict else model, "best": torch.inf})
    assert not notices.text
    model.bias.data[1] = torch.nan
    lockstep.save(tmp_path, {"model": model.state_dict() if as_dict else model})
    assert "NaN or infinity in model/bias." in notices.text


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.slow = inner, inner.param_groups, None
        self.zero_grad = inner.zero_grad

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        self.slow = self.slow or [weight.clone() for weight in weights]
        self.inner.step()
        for weight, slow in zip(weights, self.slow, strict=True):
            weight.copy_(slow.lerp_(weight, 0.5))
        self.param_groups[0]["lr"] *= 0.9

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups, self.slow = self.inner.param_groups, state["slow"]


@pytest.mark.parametrize("into", ["sharded", "torch"])
@on_ranks(2)
def test_a_wrapper_around_a_sharded_optimizer_resumes(ctx, tmp_path, into):
    def wrapped(kind, seed):
        state = build(kind, seed)
        return state | {"optimizer": Lookahead(state["optimizer"])}

    state, resumed, oracle, bare = (
        wrapped("sharded", 0),
        wrapped(into, 1),
        wrapped("torch", 0),
        build(into),
    )
    train(state, range(2))
    lockstep.save(tmp_path, state)
    lockstep.load(tmp_path, resumed)
    lockstep.load(tmp_path, bare)
    assert_equal(snapshot(bare), snapshot(state | {"optimizer": state["optimizer"].inner}))
    train(resumed, range(2, 5))
    train(oracle, range(5))
    torch.testing.assert_close(*(each["model"].state_dict() for each in (resumed, oracle)))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(2)
def test_without_strict_what_does_not_fit_is_left_alone_and_named_once(ctx, tmp_path, kind):
    def trained(seed, **sizes):
        torch.manual_seed(seed)
        layers = nn.ParameterDict({name: torch.randn(size) for name, size in sizes.items()})
        model = lockstep.DDP(layers)
        optimizer = OPTIMIZERS[kind](model.parameters())
        sum(param.square().sum() for param in model.parameters()).backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    old, new = trained(0, body=300, head=5, old=2), trained(1, body=300, head=7, new=2)
    lockstep.save(tmp_path, old | {"gain": nn.Parameter(torch.ones(2))})
    saved, expected = snapshot(old), snapshot(new)
    expected["model"]["body"], expected["state"][0] = saved["model"]["body"], saved["state"][0]
    with pytest.raises(CheckpointError, match="strict=False"):
        lockstep.load(tmp_path, new)
    more = {"gain": nn.Parameter(torch.zeros(3)), "epoch": 4}
    with mock.patch("lockstep.checkpoint.loading.notice") as notice:
        assert lockstep.load(tmp_path, new | more, strict=False)["epoch"] == 4
    assert_equal(snapshot(new), expected)
    (text,) = (call.args[0] for call in notice.call_args_list)
    for name in ("model/head", "model/old", "model/new", "optimizer/params/head", "gain", "epoch"):
        assert repr(name) in text
    assert "body" not in text


@on_ranks(2)
def test_what_a_wrapper_adds_to_every_ranks_state_comes_back_on_every_rank(ctx, tmp_path):
    def make():
        model = lockstep.DDP(nn.Linear(3, 3))
        return {
            "model": model,
            "opt": lockstep.optim.ShardedOptimizer(model.parameters(), torch.optim.Adam),
        }

    state, resumed = make(), make()
    state["model"](torch.ones(3)).sum().backward()
    state["opt"].step()
    for param in state["model"].parameters():
        state["opt"].state[param]["slow"] = param.detach() * 2
    lockstep.save(tmp_path, state)
    lockstep.load(tmp_path, resumed)
    for param in resumed["model"].parameters():
        assert torch.equal(resumed["opt"].state[param]["slow"], param * 2)
