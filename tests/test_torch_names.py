"""Every private name of torch's that the package uses. A new release should fail here first."""

import ast
import inspect
import pkgutil
import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group, _fsdp_state
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.parallel import DistributedDataParallel

import lockstep
from lockstep import _torch

# Modules and classes, each with its names. Where a name has changed, either spelling will do.
IMPORTABLE = {
    "torch": """_disable_dynamo _lazy_clone _fused_adam_ _fused_adamw_ _foreach_add_ _foreach_sub_
        _foreach_copy_ _foreach_mul_ _foreach_norm _foreach_zero_""",
    "torch.ops.aten": """_amp_foreach_non_finite_check_and_unscale_ _foreach_clamp_max_ _to_copy
        _foreach_clamp_min_ _foreach_div_ _local_scalar_dense _unsafe_view""",
    "torch.ops.aten.add.Tensor": "_schema",
    "torch._C": """_ExcludeDispatchKeyGuard _are_functorch_transforms_active _current_autograd_node
        _construct_storage_from_data_pointer _current_graph_task_id _data_address _is_cow_tensor
        _disabled_torch_function_impl _dispatch_has_kernel _get_fp32_precision_getter Future
        _get_sdp_priority_order _len_torch_dispatch_stack _len_torch_function_stack
        _DisableTorchDispatch DisableTorchFunction
        _storage_Use_Count _will_engine_execute_node DisableTorchFunctionSubclass""",
    "torch._C._autograd": "_get_current_graph_task_keep_graph _top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy",
    "torch._C._dynamo.guards": "GlobalStateGuard TensorGuards",
    "torch._C._functions": "AccumulateGrad",
    "torch._dynamo.compiled_autograd": "in_compiled_autograd_region",
    "torch._dynamo.utils": "counters",
    "torch._functorch.config": "check_custom_op_aliasing",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch._utils": "_flatten_dense_tensors _unflatten_dense_tensors",
    "torch.Tensor": """_backward_hooks _base _make_wrapper_subclass _post_accumulate_grad_hooks
        _values _version""",
    "torch.UntypedStorage": "_cdata _new_with_weak_ptr",
    "torch.accelerator": "_get_device_index",
    "torch.amp.GradScaler": "_check_scale_growth_tracker",
    "torch.autograd": "_profiler_enabled",
    "torch.autograd.Variable": "_execution_engine",
    "torch.autograd.graph": "_engine_run_backward",
    "torch.cuda": "_get_device_index _parse_visible_devices _sleep",
    "torch.distributed": """_all_gather_base|all_gather_single
        _reduce_scatter_base|reduce_scatter_single""",
    "torch.distributed.ProcessGroup": "_device_types _get_backend",
    "torch.distributed.ProcessGroupGloo": """_Options _get_sequence_number_for_group
        set_timeout|_set_default_timeout all_gather_single|_allgather_base
        reduce_scatter_single|_reduce_scatter_base""",
    "torch.distributed.ProcessGroupGloo._Options": "_devices _threads _timeout",
    "torch.distributed.distributed_c10d._world": "pg_group_ranks pg_map",
    "torch.distributed.elastic.agent.server.local_elastic_agent.LocalElasticAgent": """_rendezvous
        _monitor_workers _shutdown _start_workers""",
    "torch.distributed.tensor._utils": """compute_local_shape_and_global_offset
        _compute_local_shape_and_global_offset""",
    "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
    "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
    "torch.distributed.DeviceMesh": "_flatten",
    "torch.distributed.utils": "_to_kwargs",
    "torch.jit._builtins": "_find_builtin _register_builtin",
    "torch.nn.Module": "_call_impl _compiled_call_impl",
    "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    "torch.nn.modules.module": """_global_backward_hooks _global_backward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks""",
    "torch.nn.parallel.DistributedDataParallel": """_get_active_ddp_module _inside_ddp_forward
        _passing_sync_batchnorm_handle""",
    "torch.optim.optimizer": "_global_optimizer_post_hooks _global_optimizer_pre_hooks",
    "torch.utils.data._utils.signal_handling": "_set_worker_signal_handlers",
    "torch.utils._device": "_device_constructors",
    "torch.utils._python_dispatch.TorchDispatchMode": "ignore_compile_internals",
    "torch.utils._pytree": "tree_leaves tree_map_only",
}
IN_CUDA_BUILDS = {
    "torch._C": """_cuda_endAllocateToPool _cuda_getCurrentRawStream _cuda_getDeviceCount _cuda_init
        _cuda_releasePool""",
    "torch._C._CudaDeviceProperties": "pci_bus_id pci_device_id pci_domain_id",
    "torch.distributed.ProcessGroupNCCL": """_get_sequence_number_for_group get_error options
        set_timeout|_set_default_timeout""",
    "torch.distributed.ProcessGroupNCCL.Options": "_timeout global_ranks_in_group",
}


def optimizer_that_has_stepped():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return optimizer


def stepping_in_backward():
    _apply_optimizer_in_backward(torch.optim.SGD, [param := torch.nn.Parameter(torch.ones(1))], {})
    return param


def names_in_source(owner):
    return SimpleNamespace(**dict.fromkeys(re.findall(r"\w+", inspect.getsource(owner))))


# What makes an object, and the names that only an instance has.
ON_INSTANCES = {
    torch.nn.Module: "_buffers _modules _non_persistent_buffers_set _parameters",
    optimizer_that_has_stepped: """_opt_called _optimizer_load_state_dict_post_hooks
        _optimizer_load_state_dict_pre_hooks _optimizer_step_post_hooks
        _optimizer_step_pre_hooks""",
    stepping_in_backward: "_in_backward_optimizers",
    lambda: torch.nn.ReLU().state_dict(): "_metadata",
    lambda: torch.amp.GradScaler("cpu"): "_per_optimizer_states",
    lambda: torch.compile(torch.nn.ReLU(), backend="eager"): "_orig_mod",
    lambda: checkpoint_wrapper(torch.nn.ReLU()): "_checkpoint_wrapped_module",
    lambda: DTensor: "_local_tensor _spec",
    lambda: names_in_source(_fsdp_param): """_module_info _unsharded_param sharded_param
        unsharded_accumulated_grad shared_modules shared_param_names param_name""",
    lambda: names_in_source(_fsdp_param_group): """_all_gather_result _post_reduce_event unshard
        _reduce_dtype wait_for_unshard post_backward finalize_backward reshard fsdp_params mesh_info
        reduce_grads all_reduce_grads gradient_divide_factor force_sum_reduction_for_comms
        _partial_reduce_output all_gather_event all_gather_work""",
    lambda: names_in_source(_fsdp_state): """_fsdp_param_groups|_fsdp_param_group _is_root
        _root_post_backward_final_callback _state_ctx is_last_backward
        post_backward_final_callback_queued""",
    lambda: names_in_source(distribute_module): "_distribute_module_applied",
    lambda: names_in_source(SimpleElasticAgent): "_remaining_restarts",
    lambda: names_in_source(torch.nn.Module): "_extra_state|_EXTRA_STATE_KEY_SUFFIX",
    lambda: names_in_source(
        DistributedDataParallel
    ): "_ddp_ignored _ddp_params_and_buffers_to_ignore",
}
# Python's, the trainers', apex's, and our own that are set by name or are parts of names.
NOT_TORCHS = re.compile(
    r"""_(actions|asdict|current_frames|exit|fields|find_and_load_unlocked|frozen_importlib|getframe
    |make|replace|ddp_comm_\w+|ddp_kwargs|is_accelerate_prepared|model_averaging_period|models
    |amp_[a-z_]*[a-z]|lazy_init_maybe_master_weights|master_params_to_model_params|join_settings
    |signal_connector|slurm_sigusr_handler_fn|lockstep_sharded_over
    |collate|experts|options|saved_masters|without_casts|GLOBAL|all|bytes|foreach_|global_)""",
    re.VERBOSE,
)


def missing_from(owner, names):
    return [n for n in names.split() if not any(hasattr(owner, each) for each in n.split("|"))]


def test_torch_has_every_private_name_that_we_use():
    tables = [IMPORTABLE, IN_CUDA_BUILDS if dist.is_nccl_available() else {}]
    missing = [
        f"{path}.{name}"
        for table in tables
        for path, names in table.items()
        for name in missing_from(resolve(path), names)
    ]
    missing += [
        name for make, names in ON_INSTANCES.items() for name in missing_from(make(), names)
    ]
    assert not missing


def resolve(path):
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def test_the_list_is_complete():
    used, defined = set(), set()
    for file in Path(lockstep.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    defined.add(name)
                case ast.Name(name, ast.Store()) | ast.Attribute(
                    ast.Name("self"), name, ast.Store()
                ):
                    defined.add(name)
                case ast.Attribute(attr=name):
                    used.add(name)
                case ast.Constant(str(text)) if re.fullmatch(r"(torch\.|_)[\w.]+", text):
                    used.update(text.split("."))
                case ast.Import() | ast.ImportFrom() if re.match(r"\w+ torch", ast.unparse(node)):
                    used.update(re.findall(r"\w+", re.sub(r" as \w+", "", ast.unparse(node))))
    tables = [*IMPORTABLE, *IMPORTABLE.values(), *IN_CUDA_BUILDS.values(), *ON_INSTANCES.values()]
    unlisted = used - defined - set(re.findall(r"\w+", " ".join(tables)))
    assert not {n for n in unlisted if re.match("_[A-Za-z]", n) and not NOT_TORCHS.fullmatch(n)}


@pytest.mark.parametrize("is_new", [True, False])
def test_only_the_nccl_class_that_connects_at_once_is_given_the_device(is_new):
    nccl = mock.Mock()
    classes = {"ProcessGroupNCCL": nccl, "ProcessGroupNCCL2": nccl if is_new else mock.Mock()}
    with mock.patch.multiple(dist, create=True, **classes):
        _torch.open_nccl(None, 0, [0, 1], torch.device("cuda", 3), 10)
    assert nccl.call_args.kwargs == ({"device_id": torch.device("cuda", 3)} if is_new else {})


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")
def test_this_torchs_nccl_class_takes_a_device_exactly_if_we_give_it_one():
    is_new = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
    assert ("device_id" in dist.ProcessGroupNCCL.__init__.__doc__) == is_new


def test_the_new_nccl_back_end_is_known_and_one_with_no_way_to_set_a_time_out_is_loud():
    backend = SimpleNamespace(name=lambda: "nccl2", _get_sequence_number_for_group=lambda: 5)
    group = mock.Mock(dist.ProcessGroup, _device_types=["cuda"], _get_backend=lambda _: backend)
    with pytest.raises(AttributeError, match="timeout"):
        _torch.set_group_timeout(group, timedelta(seconds=3))
    backend.set_timeout = mock.Mock()
    _torch.set_group_timeout(group, timedelta(seconds=3))
    backend.set_timeout.assert_called_once_with(timedelta(seconds=3))
    with mock.patch.dict(dist.distributed_c10d._world.pg_group_ranks, {group: [0, 1]}, clear=True):
        assert _torch.collectives_so_far([0, 1])() == 5


def test_a_torch_that_lacks_a_name_we_would_not_miss_is_refused(monkeypatch):
    _torch.check_quiet_names()
    monkeypatch.delattr(torch.nn.Module, "_compiled_call_impl")
    with pytest.raises(ImportError, match=r"has no Module\._compiled_call_impl"):
        _torch.check_quiet_names()
