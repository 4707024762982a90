"""Steps and bytes between two hosts: network namespaces, with a rate limit on the link."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cpu_ranks as ranks
import psutil
import torch
import torch.distributed as dist
from harness import Table
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import lockstep

GIGABITS = 1


def megabytes_sent(step: ranks.Step, calls: int = 2) -> float:
    """What this host puts on the link in a step, headers included."""

    def sent() -> int:
        dist.barrier()
        return psutil.net_io_counters(pernic=True)["link"].bytes_sent

    before = sent()
    for _ in range(calls):
        step()
    return (sent() - before) / calls / 1e6


def on_host(report: Path) -> None:
    torch.set_num_threads(1)
    ctx = lockstep.init()
    contenders = {
        "lockstep, fp32": ranks.sharded(),
        "lockstep.DDP + torch's AdamW, fp32": ranks.drop_in(),
        "DDP, fp32": ranks.torch_ddp(),
        "FSDP2, fp32": ranks.fsdp2(),
        "lockstep, bf16": ranks.sharded(torch.bfloat16),
        "DDP, bf16 autocast": ranks.torch_ddp(dtype=torch.bfloat16),
        "DDP, bf16 autocast, 16-bit hook": ranks.torch_ddp(
            dtype=torch.bfloat16, hook=fp16_compress_hook
        ),
        "FSDP2, bf16": ranks.fsdp2(torch.bfloat16),
    }
    times = ranks.medians(contenders, rounds=5, calls=2)
    sent = {name: megabytes_sent(step) for name, step in contenders.items()}
    rows = [[name, times[name], sent[name], sent[name] / sent["DDP, fp32"]] for name in contenders]
    if ctx.rank == 0:
        report.write_text(json.dumps(rows))
    ctx.destroy()


def run(device: torch.device) -> Iterator[Table]:
    if not shutil.which("tc") or os.geteuid():
        print("\nhosts: skipped, as it needs iproute2 and root")
        return
    sys.path.append(str(ranks.REPOSITORY / "tests"))
    from hosts import network_of

    with network_of(2) as hosts, tempfile.TemporaryDirectory() as folder:
        limit = f"tc qdisc add dev link root tbf rate {GIGABITS}gbit burst 256kb latency 50ms"
        for host in range(2):
            hosts.run(host, *limit.split())
        report = Path(folder, "rows.json")
        for launcher in hosts.launch(__file__, str(report)):
            output = launcher.stdout.read()
            if launcher.wait():
                raise RuntimeError(f"a host failed:\n{output}")
        rows = json.loads(report.read_text())
    title = f"A step with clipping on 2 hosts, {GIGABITS} Gbit/s each way"
    yield Table(title, ["", "ms", "MB sent by a host", "bytes over DDP's"], rows)


if __name__ == "__main__":
    on_host(Path(sys.argv[1]))
