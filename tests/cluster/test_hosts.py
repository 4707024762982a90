"""Training across a network, and losing it."""

import json
import time

import pytest
from hosts import address, network_of

TIMEOUT = 15
SCRIPT = f"""
import json, sys, time, torch, lockstep

ctx = lockstep.init(timeout={TIMEOUT})
torch.manual_seed(ctx.rank)
model = lockstep.DDP(torch.nn.Linear(64, 1))
optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=0.05)
losses = []
try:
    for step in range(100_000):
        began = time.monotonic()
        x = torch.randn(32, 64)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 100:
            print("report", json.dumps([losses[0], losses[-1], lockstep.fingerprint(model)]))
except lockstep.OutOfStepError as error:
    print("report", json.dumps([error.ranks, str(error), time.monotonic() - began]))
    raise
"""


def report(process):
    lines = []
    for line in process.stdout:
        if line.startswith("report"):
            return json.loads(line.removeprefix("report"))
        lines.append(line)
    raise AssertionError("".join(lines))


def test_two_hosts_train_and_name_each_other_when_the_link_is_cut(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with network_of(2) as hosts:
        launchers = hosts.launch(str(script))
        (first, last, bits), (_, _, other_bits) = map(report, launchers)
        assert last < first / 20
        assert bits == other_bits

        hosts.run(1, "ip", "link", "set", "dev", "link", "down")
        for rank, launcher in enumerate(launchers):
            ranks, message, seconds = report(launcher)
            assert ranks == [1 - rank]
            assert f"rank {1 - rank} (host" in message
            assert "lost its network" in message
            assert seconds < TIMEOUT
        cut = time.monotonic()
        for launcher in launchers:
            assert launcher.wait(60 - (time.monotonic() - cut)) != 0


BY_HAND = """
import json, os, sys, torch, torch.distributed as dist, lockstep

if sys.argv[1] == "adopted":  # As NCCL would, the default group finds the link by itself.
    os.environ["GLOO_SOCKET_IFNAME"] = "link"
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
model = lockstep.DDP(torch.nn.Linear(1, 1))
model(torch.tensor([1.0 + dist.get_rank()])).backward()
print("report", json.dumps(model.module.weight.grad.item()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["made", "adopted"])
def test_the_host_of_the_store_may_know_it_as_localhost(how):
    job = {"WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    with network_of(2) as hosts:
        ranks = [
            hosts.start(rank, "-c", BY_HAND, how, RANK=str(rank), MASTER_ADDR=store, **job)
            for rank, store in enumerate(["localhost", address(0)])
        ]
        assert list(map(report, ranks)) == [1.5, 1.5]


RESUMING = """
import contextlib, json, os, sys, time, torch, lockstep

ctx = lockstep.init(timeout=10)
torch.manual_seed(0)
model = lockstep.DDP(torch.nn.Linear(8, 1), reproducible=True)
optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=0.05)
state = {"model": model, "optimizer": optimizer, "step": 0}
with contextlib.suppress(FileNotFoundError):
    state = lockstep.load(sys.argv[1], state)
for step in range(state["step"], 20):
    if step == 12 and ctx.world_size == 4:
        print("report", json.dumps(ctx.rank))
        while not os.path.exists(sys.argv[1] + ".cut"):
            time.sleep(0.05)
    batches = torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(step))
    for x in model.accumulate(batches):
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 9:
        lockstep.save(sys.argv[1], state | {"step": 10})
print("report", json.dumps([ctx.world_size, state["step"], lockstep.fingerprint(model)]))
"""


@pytest.mark.slow
def test_four_hosts_lose_one_and_go_on_as_three(tmp_path):
    (script := tmp_path / "train.py").write_text(RESUMING)
    options = f"--nnodes 3:4 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint {address(0)}"
    with network_of(4) as hosts:
        *_, unbroken = report(hosts.start(0, script, tmp_path / "alone"))
        launchers = [
            hosts.start(
                host,
                *f"-m lockstep run {options} --local-addr {address(host)} --rdzv-conf".split(),
                f"is_host={int(host == 0)},keep_alive_interval=2,last_call_timeout=12",
                script,
                tmp_path / "run",
            )
            for host in range(4)
        ]
        assert list(map(report, launchers)) == [0, 1, 2, 3]
        hosts.run(2, "ip", "link", "set", "dev", "link", "down")
        launchers.pop(2).kill()
        (tmp_path / "run.cut").touch()
        for launcher in launchers:
            output = launcher.stdout.read()
            assert launcher.wait() == 0, output
            assert "rank 2 did not arrive" in output
            assert f"report {json.dumps([3, 10, unbroken])}" in output
