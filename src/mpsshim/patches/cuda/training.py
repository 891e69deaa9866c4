"""Mixed precision, DataParallel and fused optimizers on MPS, and errors for what cannot work."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mpsshim.patches.cuda.devices import PATCH, is_cuda, refuse, require_first
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, quirks
from mpsshim.pytorch.operands import MPS
from mpsshim.recording import events
from mpsshim.recording.callers import FRAMEWORKS, caller

_CUDA_OPTIONS = {"fused", "capturable"}


def install(edits: Edits) -> None:
    if quirks.autocast_supports_mps():  # otherwise CUDA's is ignored
        edits.wrap(torch.autocast, "__init__", _autocast)
        for name in ("custom_fwd", "custom_bwd"):
            edits.wrap(torch.amp, name, _device_type_keyword)
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            edits.wrap(torch, name, _autocast_state)
    edits.wrap(torch.amp.GradScaler, "__init__", _grad_scaler)
    edits.wrap(nn.DataParallel, "__init__", _data_parallel_init)
    edits.wrap(nn.DataParallel, "forward", _data_parallel_forward)
    edits.wrap(nn.parallel, "data_parallel", _data_parallel)
    for optimizer in vars(torch.optim).values():
        is_optimizer = isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)
        if is_optimizer and _CUDA_OPTIONS & set(inspect.signature(optimizer).parameters):
            edits.wrap(optimizer, "__init__", _optimizer)
    edits.wrap(torch.optim.Optimizer, "add_param_group", _add_group)
    edits.wrap(torch.optim.Optimizer, "load_state_dict", _load_optimizer_state)
    edits.when_imported("torch.utils.cpp_extension", lambda module: _no_extensions(edits, module))


def _autocast(
    init: Callable[..., None], context: Any, /, device_type: str, *args: Any, **kwargs: Any
) -> None:
    init(context, "mps" if is_cuda(device_type) else device_type, *args, **kwargs)


def _device_type_keyword(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if is_cuda(kwargs.get("device_type")):
        kwargs["device_type"] = "mps"
    return function(*args, **kwargs)


def _autocast_state(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device_type", "cuda")
    if is_cuda(device) and caller() not in FRAMEWORKS:
        return function("mps")
    return function(*args, **kwargs)


def _grad_scaler(
    init: Callable[..., None], scaler: Any, /, device: Any = "cuda", *args: Any, **kwargs: Any
) -> None:
    init(scaler, "mps" if is_cuda(device) else device, *args, **kwargs)


def _data_parallel_init(
    init: Callable[..., None],
    wrapper: Any,
    /,
    module: nn.Module,
    device_ids: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Move the module to the GPU, as DataParallel does on a machine with one CUDA device."""
    for device in device_ids or ():
        require_first(device)
    init(wrapper, module, None, *args, **kwargs)
    module.to(MPS)
    wrapper.device_ids, wrapper.output_device, wrapper.src_device_obj = [0], 0, MPS
    wrapper.dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)


def _data_parallel_forward(_: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(p.is_mps for p in wrapper.parameters()):
        args, kwargs = operands.map_tensors(lambda t: t.to(MPS), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _data_parallel(
    _: Function,
    /,
    module: nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return nn.DataParallel(module, device_ids)(*inputs, **(module_kwargs or {}))


def _optimizer(
    init: Callable[..., None], optimizer: Any, /, params: Any, *args: Any, **kwargs: Any
) -> None:
    """Drop `fused` and `capturable`: MPS has them for some optimizers and releases only."""
    if any(map(kwargs.get, _CUDA_OPTIONS)) and not isinstance(params, torch.Tensor):
        params = [
            {**p, "params": _listed(p["params"])} if isinstance(p, dict) else p for p in params
        ]
        if any(t.is_mps for t in operands.tensors(params)):
            kwargs = {k: v for k, v in kwargs.items() if k not in _CUDA_OPTIONS}
            events.record(PATCH, "workaround", "the optimizer runs unfused")
    init(optimizer, params, *args, **kwargs)


def _add_group(add: Function, optimizer: Any, /, param_group: Any) -> None:
    """Clear the same options where one group has them."""
    asked = [key for key in _CUDA_OPTIONS if isinstance(param_group, dict) and param_group.get(key)]
    add(optimizer, param_group)
    if asked and any(t.is_mps for t in param_group["params"]):
        param_group.update(dict.fromkeys(asked, False))


def _load_optimizer_state(
    load: Callable[[Any, Any], None], optimizer: Any, /, state_dict: Any
) -> None:
    """Clear `fused` and `capturable` in a state that was saved on CUDA."""
    if any(t.is_mps for t in operands.tensors(optimizer.param_groups)):
        groups = [
            {**group, **{key: False for key in _CUDA_OPTIONS if group.get(key)}}
            for group in state_dict["param_groups"]
        ]
        state_dict = {**state_dict, "param_groups": groups}
    load(optimizer, state_dict)


def _listed(params: Any) -> Any:
    return params if isinstance(params, (torch.Tensor, set)) else list(params)


def _no_extensions(edits: Edits, module: types.ModuleType) -> None:
    for name in ("CUDAExtension", "load", "load_inline"):
        edits.wrap(module, name, _extension)


def _extension(build: Function, /, *args: Any, **kwargs: Any) -> Any:
    name, second = build.__name__, args[1] if len(args) > 1 else kwargs.get("sources", ())
    if name == "load_inline":
        needs_cuda = kwargs.get("cuda_sources") or (len(args) > 2 and args[2])
    else:
        sources = [second] if isinstance(second, str) else second
        needs_cuda = name == "CUDAExtension" or any(
            str(s).endswith((".cu", ".cuh")) for s in sources
        )
    if needs_cuda or kwargs.get("with_cuda"):
        refuse("a CUDA extension cannot be built or run on a Mac; use its pure PyTorch version")
    return build(*args, **kwargs)
