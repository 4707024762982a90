"""Training across a network, and losing it."""

import json
import time

from hosts import two_hosts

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
    with two_hosts() as hosts:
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
