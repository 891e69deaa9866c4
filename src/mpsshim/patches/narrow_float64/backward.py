"""Give a float64 CPU tensor its float64 gradient when that gradient arrives on MPS.

Autograd casts in C++, out of the wrappers' reach, so this takes a kernel on `_to_copy`. Such a
kernel slows every cast, and is installed only once a graph is seen to need it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ...edits import Edits
from ..shared import conversion, kernels
from ..shared.conversion import NARROW

_OP = "aten::_to_copy"
_FIRST_CALLS = 16  # of graphs of one size; after these, calls 32, 64, 128, ... are looked at
_MOST_KINDS = 10_000
_nodes_made = torch._C._autograd._get_sequence_nr


def install(edits: Edits) -> None:
    wrapper = functools.partial(_run_backward, _Watch(edits))
    edits.wrap(torch.autograd, "_engine_run_backward", wrapper)


class _Watch:
    """Looking through a graph costs a few percent of a step, so steps that look alike are sampled."""

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        self.armed = False
        self.seen: dict[int, int] = {}  # how often a step has made this many nodes
        self.nodes_so_far = 0

    def look(self, roots: Any) -> None:
        if len(self.seen) > _MOST_KINDS:
            self.seen.clear()
        with torch._C.DisableTorchFunction():
            nodes = [node for root in roots if (node := getattr(root, "grad_fn", None))]
        if _needs_kernel(nodes):
            self.arm()

    def arm(self) -> None:
        if not self.armed:
            self.armed = True
            kernels.intercept(self.edits, _OP, _to_copy)


def _run_backward(watch: _Watch, run: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not watch.armed:
        nodes_so_far = _nodes_made()
        size, watch.nodes_so_far = nodes_so_far - watch.nodes_so_far, nodes_so_far
        count = watch.seen[size] = watch.seen.get(size, 0) + 1
        if count <= _FIRST_CALLS or not count & (count - 1):
            watch.look(roots)
    try:
        return run(roots, *args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if conversion.is_refusal(error):
            watch.arm()  # the graph is spent, but the next one will get through
        raise


def _needs_kernel(stack: list[Any]) -> bool:
    """Whether, below these nodes, a gradient passes straight from MPS to a float64 tensor."""
    seen = set(stack)
    while stack:
        node = stack.pop()
        slots = _slots(node)
        if not slots and hasattr(node, "variable") and node.variable.dtype in NARROW:
            return True  # torch 2.4 shows only the leaves
        on_mps = any(slot.device.type == "mps" for slot in slots)
        for following, index in node.next_functions:
            if following is None:
                continue
            if on_mps and any(slot.dtype in NARROW for slot in _slots(following)[index:][:1]):
                return True
            if following not in seen:
                seen.add(following)
                stack.append(following)
    return False


def _slots(node: Any) -> list[Any]:
    """The dtype and device of each gradient that a node takes."""
    return list(getattr(node, "_input_metadata", ()))


def _to_copy(op: Any, native: Any, t: Tensor, /, **kwargs: Any) -> Any:
    if kwargs.get("dtype") in NARROW and t.is_mps:
        device = kwargs.get("device")
        # The engine casts first and checks the device later; it allows that for scalars only.
        engine_cast = t.dim() == 0 and torch._C._current_graph_task_id() >= 0
        if engine_cast or (device is not None and device.type == "cpu"):
            return conversion.to_cpu(t, kwargs["dtype"], "narrow_float64")
    return native(t, **kwargs)
