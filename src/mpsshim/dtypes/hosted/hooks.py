"""Give each kind of gradient hook its gradients where the program takes them to be.

A hook runs later, in another thread, so it takes its float64 region along.
"""

import functools
from typing import Any

from torch import Tensor, nn

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted import lineage, transfers
from mpsshim.dtypes.hosted.gradients import Slot, each, for_engine, for_python, slot_of, slots_of
from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.patching import facts, proxies
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import subclasses
from mpsshim.pytorch.internals import HOOKS_ATTRIBUTE, plain_to, without_torch_function
from mpsshim.pytorch.subclasses import DATA, subclasses_are_on, without_subclasses


def install(edits: Edits) -> None:
    edits.wrap(Tensor, "register_hook", _register_in_region)
    later = edits.dormant_until(facts.MPS_IS_USED)
    owner, name = subclasses.REGISTER_NODE_HOOK
    edits.set(owner, name, getattr(owner, name))  # the function, out of its `staticmethod`
    edits.wrap(owner, name, _register_on_node)
    later.wrap(*subclasses.PUSH_SAVING_HOOKS, _push_saving_hooks)


# Hooks on a tensor


class _TensorHook:
    """A hosted tensor's hook. It does not refer to the tensor, which `swap_tensors` would refuse."""

    def __init__(self, hook: Function, t: Tensor) -> None:
        functools.update_wrapper(self, hook, updated=())
        self.hook, self._slot = hook, slot_of(t)

    def __call__(self, gradient: Tensor) -> Any:
        return for_engine(self.hook(for_python(gradient, self._slot)), self._slot)


def register_hook(register: Function, t: Tensor, /, hook: Function) -> Any:
    return proxies.original(register)(t, _TensorHook(hook, t))


def _register_in_region(register: Function, t: Tensor, /, hook: Function) -> Any:
    in_region = modes.current_region() != modes.NO_REGION
    return register(t, modes.bound(hook) if in_region else hook)


def set_data(t: Tensor, value: Tensor) -> None:
    """`t.data = value`, after which `t` is hosted if the value was, and its hooks have followed."""
    is_seen = subclasses_are_on()
    with without_torch_function():
        DATA.__set__(t, value)
        if isinstance(value, Hosted):
            host(t)
        elif isinstance(t, Hosted) and (is_seen or not value.is_cpu):
            t.__class__ = t.plain_class  # type: ignore[assignment]
        hooks = getattr(t, HOOKS_ATTRIBUTE) or {}
    for key, hook in list(hooks.items()):
        own = hook.hook if isinstance(hook, _TensorHook) else hook
        hooks[key] = _TensorHook(own, t) if isinstance(t, Hosted) else own


# Hooks on a node of the graph, which a module's backward hooks are too


def _register_on_node(register: Function, /, hooks: Any, hook: Function) -> Any:
    region = modes.current_region()

    @functools.wraps(hook, updated=())
    def adapted(*gradients: Any) -> Any:
        """It is given the outputs' gradients; if the node has run, its inputs' before them."""
        if not facts.HOSTED.holds or (node := subclasses.current_node()) is None:
            return hook(*gradients)
        slots = _slots_at(node, *gradients)
        with modes.resumed(region):
            result = hook(*map(functools.partial(each, for_python), gradients, slots))
        return each(for_engine, result, slots[0]) if isinstance(result, tuple) else result

    return register(hooks, adapted)


def _slots_at(node: Any, *gradients: Any) -> list[list[Slot | None]]:
    def slots(found: Any, makers: list[Any]) -> list[Slot | None]:
        return [
            slot and slot._replace(is_hosted=not slot.is_on_device and lineage.is_hosted(maker))
            for slot, maker in zip(slots_of(found), makers, strict=False)
        ]

    of_outputs = slots(gradients[-1], [node] * len(gradients[-1]))
    if len(gradients) == 1:
        return [of_outputs]
    return [slots(gradients[0], [before for before, _ in node.next_functions]), of_outputs]


# Hooks on saved tensors


def _push_saving_hooks(push: Function, /, pack: Function, unpack: Function) -> Any:
    """Put what a hosted op saved back on the CPU, if the hooks have sent it to the device."""
    if isinstance(pack, nn.Module):  # the compiler inlines a graph
        return push(pack, unpack)

    def pack_with_place(t: Tensor) -> Any:
        return pack(t), slot_of(t), modes.current_region()

    def unpack_in_place(packed: Any) -> Any:
        value, slot, region = packed
        with modes.resumed(region):
            t = unpack(value)
        with without_subclasses():
            if isinstance(t, Tensor) and t.is_mps and not slot.is_on_device:
                return plain_to(transfers.download(t), slot.dtype)
        return t

    return push(pack_with_place, unpack_in_place)
