"""The state of the running backward."""

import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

# The number of the backward that this thread is running, or -1. Nested ones have their own.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def backwards_running() -> int:
    """How many calls of `backward()` are open, in all threads. Slow: it reads their stacks."""
    entry = torch.autograd.graph._engine_run_backward.__code__
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return sum(frame.f_code is entry for stack in stacks for frame, _ in stack)


def backward_retains_graph() -> bool:
    """Whether the running backward has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_compiled_autograd() -> bool:
    """Whether compiled autograd is running a backward. It calls hooks, but no callbacks."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def inside_torch_func() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def running_node() -> Node | None:
    """The autograd node that this thread is evaluating."""
    return torch._C._current_autograd_node()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward succeeds; a failed one drops it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_accumulator(node: Node | None) -> bool:
    """Whether `node` is one that adds to a leaf's `.grad`."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def nodes_below(roots: Iterable[Node]) -> Iterator[Node]:
    """`roots` and all that a backward may reach from them, each once."""
    stack = list(roots)
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)


def leaves_of_compiled_nodes(root: Node) -> set[int]:
    """The ids of the leaves below `root` whose gradients come straight out of compiled code."""
    compiled = (node for node in nodes_below([root]) if node.name() == "CompiledFunctionBackward")
    children: Iterator[Any] = (child for node in compiled for child, _ in node.next_functions)
    return {id(child.variable) for child in children if is_accumulator(child)}


def will_accumulate(leaf: torch.Tensor | Node, reached: bool = False) -> bool:
    """Whether the running backward, not counting those nested in it, adds to the leaf's `.grad`.

    Say if the leaf has been `reached`: torch leaves out the one that `backward()` was called on.
    """
    node = torch.autograd.graph.get_gradient_edge(leaf).node if torch.is_tensor(leaf) else leaf
    try:
        return torch._C._will_engine_execute_node(node) or reached
    except RuntimeError:  # Raised for the inputs of `autograd.grad`.
        return False


def with_several_gradient_hooks(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that have more than one post-accumulate-grad hook."""
    return [param for param in params if len(param._post_accumulate_grad_hooks or ()) > 1]


# The tables of a tensor's hooks, each of which may be None.
tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


@torch.inference_mode(False)
def renew_accumulator(leaf: torch.Tensor) -> bool:
    """Have the next forward make a new node for `leaf.grad`. False if that would lose a hook.

    An old graph keeps the node alive, and it runs on the stream of the forward that made it.
    """
    edge: Any = torch.autograd.graph.get_gradient_edge
    edge(leaf).node.metadata["lockstep"] = True
    node = edge(leaf).node
    if node.metadata.pop("lockstep", False):
        with node.register_hook(print) as after, node.register_prehook(print) as before:
            if any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after)):
                return False
        data = leaf.data  # torch lets go of the node when the dtype changes.
        leaf.data = data.new_empty(0, dtype=torch.half if data.itemsize > 2 else torch.float)
        leaf.data = data
    return True
