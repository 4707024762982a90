"""A scheduler's signal to one rank, under the trainers, with a sharded optimizer."""

import os
import signal
import time
from unittest import mock

import torch
import torch.distributed as dist

from lockstep.testing import on_ranks


def signal_in_forward(run, number, signal_number):
    """Rank 1 gets it in the middle of that forward, counted from 1."""

    def send(*_):
        if run.rank == 1 and len(run.losses) == number:
            os.kill(os.getpid(), signal_number)
            time.sleep(0.1)

    run.model.register_forward_hook(send)


@on_ranks(2)
def test_transformers_saves_and_stops_at_one_step(ctx, tmp_path):
    from trainer_runs import Run, hf_trainer, train
    from transformers.trainer_jit_checkpoint import CheckpointManager

    run, before = Run(ctx.device, tmp_path / "stopped"), signal.getsignal(signal.SIGTERM)
    signal_in_forward(run, 3, signal.SIGTERM)
    with mock.patch.object(CheckpointManager.__init__, "__defaults__", (0,)):  # It would wait 3 s.
        trainer = hf_trainer(run, enable_jit_checkpoint=True)
    trainer.train()
    dist.barrier()
    assert trainer.state.global_step == 2 and signal.getsignal(signal.SIGTERM) == before
    assert os.listdir(run.folder) == ["checkpoint-2"]
    assert not list(run.folder.rglob("*incomplete*"))
    resumed = train("transformers", ctx, tmp_path / "resumed", resume=run.folder / "checkpoint-2")
    whole = train("transformers", ctx, tmp_path / "whole")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@on_ranks(2)
def test_lightning_saves_between_steps_and_requeues_once(ctx, tmp_path):
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from trainer_runs import Run, with_lightning

    task = {"NTASKS": 2, "PROCID": ctx.rank, "LOCALID": 0, "NODEID": ctx.rank, "JOB_ID": 77}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in task.items()})
    os.environ["SLURM_NTASKS_PER_NODE"] = "1"
    run = Run(ctx.device, tmp_path, epochs=1)
    signal_in_forward(run, 3, signal.SIGUSR1)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call") as scontrol:
        with_lightning(run, cluster=SLURMEnvironment)
    assert scontrol.call_args_list == [mock.call(["scontrol", "requeue", "77"])] * (ctx.rank == 0)
    (file,) = tmp_path.glob("hpc_ckpt_*")
    saved = torch.load(file)
    assert saved["global_step"] == saved["optimizer_states"][0]["state"][0]["step"] == 2

    resumed = Run(ctx.device, tmp_path, epochs=1, resume="hpc")
    assert with_lightning(resumed, cluster=SLURMEnvironment).global_step == 3
