"""Every private or version-dependent use of torch, so that a new release breaks one folder."""

# ruff: noqa: F403
from lockstep._torch.autograd import *
from lockstep._torch.cuda import *
from lockstep._torch.data import *
from lockstep._torch.dispatch import *
from lockstep._torch.dynamo import *
from lockstep._torch.fsdp import *
from lockstep._torch.groups import *
from lockstep._torch.modules import *
from lockstep._torch.optimizers import *
from lockstep._torch.profiler import *
from lockstep._torch.required import *
from lockstep._torch.tensors import *
