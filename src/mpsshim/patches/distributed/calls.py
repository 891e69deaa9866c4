"""Stage each call: at a group's methods for Python callers, and at the ops' kernels for C++.

Python gets its `Work` back while gloo is still busy. C++ waits where no wrapper can see it, so there
a call is complete when it returns. DistributedDataParallel's reducer makes its calls in one order on
every rank, so that cannot deadlock.
"""

import functools
import time
from typing import Any

import torch.distributed as dist

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.patches.distributed import pending, staging
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, kernels, operands, process_groups
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs
from mpsshim.pytorch.process_groups import Kind, gloo_groups
from mpsshim.recording import events


def install(edits: Edits) -> None:
    later = first_use.deferred(edits)
    for kind, names in process_groups.METHODS.items():
        for name in names.split():
            later.wrap_if_present(dist.ProcessGroup, name, functools.partial(_method, name, kind))
    edits.wrap(dist.ProcessGroup, "barrier", _barrier)  # torch chooses MPS for it unasked
    for kind, names in process_groups.OPS.items():
        for name in filter(internals.is_op, (f"c10d::{name}" for name in names.split())):
            kernels.intercept(edits, name, functools.partial(_kernel, kind))
    sparse_gradients = functools.partial(_kernel, Kind.REDUCE)
    kernels.intercept(edits, "c10d::allreduce_", sparse_gradients, backend="SparseMPS")
    edits.when(facts.MPS_IS_USED, _bypass_hosted_handler)


def _bypass_hosted_handler(edits: Edits) -> None:
    """Keep calls from the hosted tensor's handler, which cannot tell what they write, or when."""
    if check := getattr(dist.distributed_c10d, "has_torch_function", None):
        edits.set(dist.distributed_c10d, "has_torch_function", functools.partial(_unhosted, check))


def _unhosted(has_torch_function: Function, arguments: Args) -> Any:
    return has_torch_function([value for value in arguments if not isinstance(value, Hosted)])


def _method(
    name: str, kind: Kind, method: Function, group: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if group not in gloo_groups or not staging.is_needed((args, kwargs)):
        work = method(group, *args, **kwargs)
        return work if kind in (Kind.SEND, Kind.RECEIVE) else pending.in_order(group, work)
    root = None
    if kind is Kind.BROADCAST:  # it is given as a number, or among the options
        given = args[1] if len(args) > 1 else kwargs.get("root", kwargs.get("opts", 0))
        root = getattr(given, "rootRank", given)
    call = _StagedCall(name, kind, group, root, args, kwargs)
    work = method(group, *call.args, **call.kwargs)
    call.follow(work)
    return work


def _kernel(kind: Kind, op: OpOverload, native: kernels.Native, /, *args: Any) -> Any:
    named = dict(zip(kernels.positional_names(op), args, strict=False))
    group = dist.ProcessGroup.unbox(named["process_group"])
    if native is not None and group not in gloo_groups:
        return native(*args)
    name = operands.name_of(op).removeprefix("c10d::").strip("_")
    call = _StagedCall(name, kind, group, named.get("root_rank"), args, {})
    with internals.without_torch_function():
        returned = op(*call.args)
    boxed = returned[-1] if isinstance(returned, tuple) else returned
    work = dist.Work.unbox(boxed)
    call.follow(work)
    if kind is not Kind.SEND:
        work.wait()
    return (args[0], boxed) if isinstance(returned, tuple) else boxed


def _barrier(barrier: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = args[0] if args else kwargs.get("opts")
    is_on_mps = getattr(getattr(options, "device", None), "type", None) == "mps"
    if options is not None and is_on_mps and group in gloo_groups:
        options.device = CPU
    return pending.in_order(group, barrier(group, *args, **kwargs))


class _StagedCall:
    """One call, with its arguments as gloo is to get them."""

    def __init__(
        self, name: str, kind: Kind, group: Any, root: int | None, args: Args, kwargs: Kwargs
    ) -> None:
        self._name, self._kind, self._group = name, kind, group
        self._started = time.perf_counter()
        self._staging = staging.Staging(is_alone=group.size() == 1)
        self._is_root = kind is Kind.BROADCAST and root == group.rank()
        self.args = [self._stage(value, index == 0) for index, value in enumerate(args)]
        self.kwargs = {
            key: self._stage(value, not args and key.startswith(("tensor", "output")))
            for key, value in kwargs.items()
        }

    def _stage(self, value: Any, is_first: bool) -> Any:
        if not is_first or self._kind is Kind.SEND:
            return self._staging.inputs(value)
        is_read = self._is_root or self._kind is Kind.REDUCE
        # A root that gives several tensors has one of them copied to the others.
        is_written = not self._is_root or len(list(operands.tensors(value))) > 1
        return self._staging.results(value, is_read, is_written)

    def follow(self, work: Any) -> None:
        """Record the call, which gloo has accepted, and see that its results get written."""
        if nbytes := self._staging.nbytes:
            what = f"{self._name} went through the CPU (gloo cannot reach MPS)"
            seconds = time.perf_counter() - self._started
            events.record(
                "distributed", "cpu", what, nbytes=nbytes, seconds=seconds, message="copied"
            )
        if self._kind is Kind.RECEIVE:
            pending.add(work, self._staging)
        elif self._kind is not Kind.SEND:
            pending.add(work, self._staging, self._group)
            if self._staging.is_alone:
                work.wait()
