"""`lockstep run`: torch's elastic agent, made to name the first cause and leave nothing behind."""

import argparse
import logging
import os
import re
import signal
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher import api as launcher

from lockstep._signals import SIGNALS
from lockstep.comm import descriptors
from lockstep.errors import LockstepError
from lockstep.launch import bootstrap, failures, rendezvous
from lockstep.launch.options import child_environment, is_single_host

_DEFAULT_PORT = 29500  # Several hosts need a port that all know; this is torchrun's.
# While the only failures are echoes, how long the rank that caused them gets to speak up.
_ECHO_SECONDS = 3


def launch(options: argparse.Namespace) -> int:
    """Run the ranks that `options.parse` describes, and return the command's exit status."""
    os.environ.update(child_environment(options))
    if "LOGLEVEL" not in os.environ:
        # Their warnings on stopping ranks bury the cause, and may blame the wrong rank.
        logging.getLogger(SignalException.__module__).setLevel(logging.CRITICAL)
        logging.getLogger(RunResult.__module__).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        watch = _Watch(Path(folder), is_single_host(options))
        config, program, arguments = _configure(options, folder)
        descriptors.room(2 * config.nproc_per_node * config.max_nodes)  # It may serve their store.
        # launch_agent takes no agent class, and a copy of it would miss torchrun's next option.
        launcher.LocalElasticAgent = _agent_class(watch, config.rdzv_endpoint)  # type: ignore[misc]
        try:
            launcher.launch_agent(config, program, arguments)
        except ChildFailedError:
            print(watch.report, file=sys.stderr)
            return watch.status
        except SignalException as error:
            print(f"lockstep: stopped by {error.sigval.name}.", file=sys.stderr)
            return 128 + error.sigval
        except (RendezvousError, dist.DistError) as error:
            print(f"lockstep: {_lost_contact(config, error)}", file=sys.stderr)
            return 1
        except Exception as error:
            if watch.has_started or isinstance(error, LockstepError):
                raise
            raise _refusal(error) from None
    return 0


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _refusal(error: Exception) -> LockstepError:
    return LockstepError(
        f"torch refuses these options: {_first_line(error)}. See `torchrun --help`."
    )


def _lost_contact(config: launcher.LaunchConfig, error: Exception) -> str:
    return (
        f"no contact with the other hosts through {config.rdzv_endpoint}: "
        f"{_first_line(error.__cause__ or error)}. Check that all launchers are running, with the "
        "same --nnodes, address and port, and that the port is free and can be reached."
    )


def _configure(
    options: argparse.Namespace, folder: str
) -> tuple[launcher.LaunchConfig, Any, list[str]]:
    """What torchrun would start, with our rendezvous on one host and our bootstrap in each rank."""
    port = options.master_port
    options.master_port = _DEFAULT_PORT if port is None else port
    options.run_path = False  # It only changes how torchrun starts the same script.
    # The agent expands ${local_rank} in arguments, and would also turn $$ into $.
    extra = ["--local_rank=${local_rank}"] if options.local_rank_arg else []
    options.training_script_args = extra + [
        re.sub(r"\$(?!\{local_rank\})", "$$", word) for word in options.training_script_args
    ]
    if "SIGUSR1" not in options.signals_to_handle:  # Slurm's usual warning before a time limit.
        options.signals_to_handle += ",SIGUSR1"
    try:
        config, program, arguments = torchrun.config_from_args(options)
    except (ValueError, AssertionError, RuntimeError) as error:
        raise _refusal(error) from None

    if is_single_host(options):
        config.rdzv_backend, config.rdzv_configs = rendezvous.BACKEND, {"port": port}
        if options.rdzv_id == "none":
            config.run_id = str(uuid.uuid4())
    elif options.standalone:
        raise LockstepError("--standalone means one host. Leave out either it or --nnodes.")
    if not options.no_python:
        kind = "module" if options.module else "script"
        script = [options.training_script, *options.training_script_args]
        arguments = ["-u", bootstrap.__file__, folder, kind, *script]
    return config, program, arguments


class _Watch:
    """What the launcher knows of the ranks of one attempt."""

    def __init__(self, folder: Path, single_host: bool) -> None:
        self.report = "lockstep: the ranks failed."
        self.status = 1
        self.has_started = False
        self._folder = folder
        self._single_host = single_host
        self._ranks: dict[int, psutil.Process] = {}
        self._descendants: set[psutil.Process] = set()

    def start(self, pids: dict[int, int]) -> None:
        """Begin to follow the processes `pids`, given by rank."""
        self.has_started = True
        for rank, pid in pids.items():
            with suppress(psutil.NoSuchProcess):
                self._ranks[rank] = psutil.Process(pid)

    def ended(self) -> set[int]:
        """The ranks whose process has exited."""
        return {rank for rank, process in self._ranks.items() if not _is_running(process)}

    def awaits_cause(self, ended: set[int]) -> bool:
        """Whether ranks have only just lost a peer that is still unwinding its own error."""
        recorded = failures.read_recorded(self._folder)
        if not recorded or not all(failure.is_echo for failure in recorded.values()):
            return False
        recent = time.time() - min(failure.when for failure in recorded.values()) < _ECHO_SECONDS
        return recent and bool(self._ranks.keys() - ended - recorded.keys())

    def blame(self, result: RunResult, ended: set[int], now: float) -> None:
        """Work out the report and the exit status of a failed attempt."""
        exitcodes = {rank: failure.exitcode for rank, failure in result.failures.items()}
        if exitcodes:
            recorded = failures.read_recorded(self._folder)
            ordered = failures.in_order_of_blame(recorded, exitcodes, ended, now)
            self.report = failures.report(ordered, ended - exitcodes.keys(), self._single_host)
            self.status = ordered[0].status

    def find_descendants(self) -> None:
        """Remember what the ranks have started, while that can still be traced to them."""
        for process in self._ranks.values():
            with suppress(psutil.Error):
                self._descendants.update(process.children(recursive=True))

    def sweep(self) -> None:
        """Kill what is left of this attempt."""
        for process in self._ranks.values():
            # Each rank leads a process group, whose number is not reused while it has a member.
            if process.is_running() or not psutil.pid_exists(process.pid):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        for file in self._folder.iterdir():
            file.unlink()
        self.forget()

    def forget(self) -> None:
        """Let go of the ranks, and of whatever they meant to leave running."""
        self._ranks, self._descendants = {}, set()


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _agent_class(watch: _Watch, endpoint: str) -> type[LocalElasticAgent]:
    class Agent(LocalElasticAgent):
        """Overrides the methods that torch documents as an agent's extension points."""

        def _rendezvous(self, worker_group: WorkerGroup) -> None:
            super()._rendezvous(worker_group)
            if worker_group.spec.rdzv_handler.get_backend() == "c10d":
                self._ranks_store = rendezvous.replace_store(worker_group, endpoint)

        def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
            pids = super()._start_workers(worker_group)
            watch.start({each.global_rank: pids[each.local_rank] for each in worker_group.workers})
            return pids

        def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
            # Look first: torch stops the other ranks as soon as it sees that one has failed.
            ended = watch.ended()
            if ended:
                watch.find_descendants()
                if watch.awaits_cause(ended):
                    return RunResult(state=WorkerState.HEALTHY)
            now = time.time()
            result = super()._monitor_workers(worker_group)
            if result.state == WorkerState.SUCCEEDED:
                watch.forget()
            elif result.is_failed():
                watch.blame(result, ended, now)
                if self._remaining_restarts:
                    again = f"restarting the ranks ({self._remaining_restarts - 1} restarts left)"
                    print(f"{watch.report}\nlockstep: {again}.", file=sys.stderr)
            return result

        def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, **options: Any) -> None:  # type: ignore[override]
            # A scheduler may repeat its signal while the ranks are saving.
            repeats = SIGNALS if isinstance(sys.exc_info()[1], SignalException) else ()
            try:
                watch.find_descendants()
                for number in repeats:
                    signal.signal(number, signal.SIG_IGN)
                if death_sig == signal.SIGINT:
                    print("\nlockstep: stopping. Ctrl-C again kills at once.", file=sys.stderr)
                super()._shutdown(death_sig, **options)
            finally:
                watch.sweep()

    return Agent
