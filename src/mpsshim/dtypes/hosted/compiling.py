"""Let `torch.compile` trace exact float64, and run the graphs that hold it without compiling them.

The compiler sees a hosted tensor as what it claims to be: a plain tensor on `mps`. No backend could
compile float64 for that device, but the traced graph is Python code, which runs as the program's
own does. Graphs without float64 go to the backend as always.
"""

import types
from typing import Any

from torch import Tensor

from mpsshim.dtypes import modes, narrowing
from mpsshim.dtypes.hosted import symbolic, transforms
from mpsshim.dtypes.hosted.tensor import Hosted, is_hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching import proxies
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, functorch, operands, subclasses
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import MPS, Args, Kwargs
from mpsshim.recording import events, float64_work

NOT_COMPILED = "a graph of torch.compile holds float64, and runs uncompiled"


def install(edits: Edits) -> None:
    edits.when_imported(compiler.MODULE, lambda dynamo: _cover_compiler(edits))


def _cover_compiler(edits: Edits) -> None:
    stages = compiler.stages()
    edits.wrap(*stages.classify_input, _classify_input)
    edits.wrap(*stages.make_fake, _make_fake)
    edits.wrap(*stages.make_variable, _make_variable)
    edits.wrap_if_present(*stages.is_tensor_method, _is_tensor_method)
    edits.wrap(*stages.run_on_fakes, _run_on_fakes)
    edits.wrap(*stages.call_backend, _call_backend)


def _classify_input(classify: Function, builder: Any, value: Any, /) -> Any:
    if isinstance(value, Hosted):
        compiler.accept_input_class(type(value))
    variable = classify(builder, value)
    if isinstance(value, proxies.Handle) and compiler.inlines_closure(variable):
        # As an optimizer's update is. The guard on its closure would refuse anything but a function.
        return compiler.variable_for_attribute(builder, value, "__wrapped__")
    return variable


def _make_fake(make: Function, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Put a hosted tensor's fake on `mps`, even if it is made from a base that is not hosted."""
    fake = make(value, *args, **kwargs)
    if is_hosted(value):
        compiler.set_fake_device(fake, MPS)
    return fake


def _make_variable(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Hide the hosted class, whose `__torch_function__` the compiler would otherwise trace."""
    kind = kwargs.get("subclass_type")
    if kind and issubclass(kind, Hosted) and not subclasses.has_own_handler(kind.plain_class):
        del kwargs["subclass_type"]
        kwargs.pop("torch_function_fn", None)
    return make(*args, **kwargs)


def _is_tensor_method(is_method: Function, value: Any, /) -> Any:
    """Have the hosted class's own `size`, `dim` and so on traced as torch's are."""
    is_ours = isinstance(value, types.MethodType) and value.__func__ in vars(Hosted).values()
    return is_ours or is_method(value)


def _run_on_fakes(
    run: Function, tracer: Any, node: Any, args: Args, kwargs: Kwargs, module: Any, /
) -> Any:
    """Where an op refuses float64 beside float32, trace it narrowed, which is how it will run."""
    try:
        return run(tracer, node, args, kwargs, module)
    except RuntimeError:
        found = [t for t in operands.tensors((args, kwargs)) if operands.is_inexact(t)]
        if {_is_double_on_mps(t) for t in found} != {True, False}:
            raise
    args, kwargs = operands.map_tensors(_narrowed, (args, kwargs))
    return run(tracer, node, args, kwargs, module)


def _call_backend(call: Function, output: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _holds_exact_float64(output, graph) and not output.export:
        advice = "compile the float32 parts by themselves"
        events.record(
            float64_work.PATCH, "workaround", NOT_COMPILED, advice=advice, message="uncompiled"
        )
        return compiler.uncompiled(graph, _keeping_hosted)
    with modes.float64("narrow"):  # a backend's own decompositions may widen what they compute
        return call(output, graph, *args, **kwargs)


def _keeping_hosted(function: Function) -> Function:
    """Replace a private function that a graph names, and whose result would lose its class."""
    name = operands.name_of(function)
    if name == compiler.GET_DATA:
        return _data_of
    if not any(name == rewrap for _, rewrap in functorch.WRAPS_AND_UNWRAPS):
        return function

    def rewrap(*args: Any, **kwargs: Any) -> Any:
        return transforms.keep_hosted(function, *args, **kwargs)

    return rewrap


def _data_of(t: Tensor) -> Tensor:
    return t.data


def _holds_exact_float64(output: Any, graph: Any) -> bool:
    return (
        (modes.is_exact() and symbolic.mode_guard.is_added())
        or any(isinstance(value, Hosted) for value in output.example_inputs())
        or any(map(_is_double_on_mps, operands.tensors(compiler.traced_values(graph))))
    )


def _is_double_on_mps(t: Tensor) -> bool:
    return t.dtype in DOUBLES and t.device.type == "mps"


def _narrowed(t: Tensor) -> Tensor:
    return plain_to(t, narrowing.stand_in(t.dtype)) if _is_double_on_mps(t) else t
