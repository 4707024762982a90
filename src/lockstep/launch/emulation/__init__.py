"""`--emulate-gpus`: patches to torch that show a program more GPUs than the machine has.

The program is deceived; torch, Triton and lockstep's engine are not. They see the real machine, so
they take the paths that work on it.

This runs while `import torch` is finishing, and any lockstep module may be the one importing it.
So nothing here imports a lockstep module that needs torch.
"""

import torch

from lockstep.launch.emulation import (
    batchnorm,
    collectives,
    cpu_cuda,
    cpu_tensors,
    placement,
    precision,
    shared_gpus,
    wrappers,
)
from lockstep.launch.emulation.machine import Machine
from lockstep.launch.emulation.patching import answer_scripts


def install() -> None:
    """Patch torch for the machine that the launcher described in the environment."""
    machine = Machine.from_environment()
    if machine.real >= machine.gpus:
        count = torch.cuda.device_count
        for module in (torch.cuda, torch.accelerator):
            answer_scripts(module, "device_count", lambda: min(count(), machine.gpus))
        return
    machine.install()
    placement.install(machine)
    wrappers.install(machine)
    collectives.install(machine)
    if machine.real:
        shared_gpus.install(machine)
    else:
        cpu_cuda.install(machine)
        cpu_tensors.install(machine)
        precision.install()
        batchnorm.install()
