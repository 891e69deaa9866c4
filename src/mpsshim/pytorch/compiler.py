"""The private torch names of `torch.compile`, looked up as in `internals.py`.

Importing the compiler takes seconds, so its own names are looked up once it has been imported.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import Part, Place, find, place, require, without_torch_function

PART: Part = "exact float64 in torch.compile"
MODULE = "torch._dynamo"
GET_DATA = "_get_data_attr"  # the function that stands for `Tensor.data` in a graph
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")

active_fake_mode = find(PART, "_guards:active_fake_mode", lambda: None)
_tracing_context = find(PART, "_guards:TracingContext.try_get", lambda: None)
_FakeTensor = find(PART, "_subclasses.fake_tensor:FakeTensor", ())
_FunctionalTensor = find(PART, "_subclasses.functional_tensor:FunctionalTensor", ())


class Stages(NamedTuple):
    """The functions through which the compiler takes a frame to a compiled graph."""

    classify_input: Place  # (builder, value)
    make_fake: Place  # (value, ...)
    make_variable: Place  # (..., subclass_type=, torch_function_fn=)
    is_tensor_method: Place  # (bound method); absent from older releases, which need no help
    run_on_fakes: Place  # (tracer, node, args, kwargs, module)
    call_backend: Place  # (output, graph module, ...)


def stages() -> Stages:
    found = Stages(
        place(PART, "_dynamo.variables.builder:VariableBuilder._wrap"),
        place(PART, "_dynamo.variables.builder:wrap_to_fake_tensor_and_record"),
        place(PART, "_dynamo.variables.builder:wrap_fx_proxy"),
        (find(PART, "_dynamo.variables:tensor"), "is_bound_tensor_method"),
        place(PART, "_dynamo.utils:run_node"),
        backend_call(),
    )
    require(PART)
    return found


def backend_call() -> Place:
    """The method that hands a traced graph to the backend."""
    found = place("torch.compile", "_dynamo.output_graph:OutputGraph.call_user_compiler")
    require("torch.compile")
    return found


def answer_is_cuda(edits: Edits, answer: Callable[[torch.device, str], bool]) -> None:
    """Have a traced `x.is_cuda` be true if `answer(device, name of the asking module)` is."""

    def read(original: Function, variable: Any, tracer: Any) -> Any:
        if variable.device and answer(variable.device, tracer.f_globals.get("__name__", "")):
            return sys.modules[MODULE].variables.ConstantVariable.create(True)
        return original(variable, tracer)

    edits.wrap(sys.modules[MODULE].variables.TensorVariable, "method_attr_is_cuda", read)


def backend_error() -> Any:
    """The class of what a failing backend makes torch raise. It has an `inner_exception`."""
    return sys.modules[f"{MODULE}.exc"].BackendCompilerFailed


def backward_compiled_at_once() -> AbstractContextManager[object]:
    """Have a graph's backward compiled with it, and not at the first backward pass, if torch can."""
    config, setting = sys.modules["torch._functorch.config"], "force_non_lazy_backward_lowering"
    return config.patch(setting, True) if hasattr(config, setting) else nullcontext()


def run_while_tracing(function: Function) -> Function:
    """Have the compiler call a function as it traces. Its own decorator would import it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compile(function: Callable[..., Any]) -> None:
    """Keep the compiler out of a function that C++ calls between graphs, and out of its callees.

    `torch.compiler.disable` would import the compiler, and add to each call. A release that lacks
    these names compiles nothing under a dispatch mode.
    """
    frames: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_symbolic(t: Tensor) -> bool:
    """Whether this is one of the tensors without values that the compiler traces with."""
    return isinstance(t, (_FakeTensor, _FunctionalTensor))


def has_real_mps_tensor(values: Any) -> bool:
    with without_torch_function():
        return any(t.is_mps and not is_symbolic(t) for t in operands.tensors(values))


def forget_value(t: Tensor) -> None:
    """Stop the compiler from running real ops on a fake tensor whose small value it knows."""
    if isinstance(t, _FakeTensor):
        t.constant = None


def set_fake_device(t: Tensor, device: torch.device) -> None:
    if isinstance(t, _FakeTensor):
        t.fake_device = device


def accept_input_class(kind: type[Tensor]) -> None:
    """Let the compiler trace a tensor subclass. Older releases trace only those on a list."""
    accepted = getattr(sys.modules[MODULE].config, "traceable_tensor_subclasses", None)
    if accepted is not None:
        accepted.add(kind)


def inlines_closure(variable: Any) -> bool:
    """Whether this stands for a function with free variables, whose code the compiler traces."""
    is_inlined = isinstance(variable, sys.modules[MODULE].variables.UserFunctionVariable)
    return is_inlined and bool(variable.fn.__closure__)


def variable_for_attribute(builder: Any, value: Any, name: str) -> Any:
    source = sys.modules[MODULE].source.AttrSource(builder.source, name)
    return type(builder)(builder.tx, source)(getattr(value, name))


def traced_values(graph_module: Any) -> list[Any]:
    """The fake values of all nodes in a graph and in its subgraphs."""
    nodes = (node for module in _graph_modules(graph_module) for node in module.graph.nodes)
    return [node.meta.get("example_value") for node in nodes]


def uncompiled(graph_module: Any, replace: Callable[[Any], Any] = lambda f: f) -> Function:
    """A traced graph as plain Python, which calls `replace(f)` in place of each function `f`."""
    for module in _graph_modules(graph_module):
        for node in module.graph.nodes:
            if node.op == "call_function":
                is_checkpoint = operands.name_of(node.target) in _CHECKPOINTS
                node.target = _checkpoint if is_checkpoint else replace(node.target)
        module.recompile()
    forward: Function = graph_module.forward
    return forward


def _checkpoint(body: Any, *args: Any, preserve_rng_state: bool = True, **options: Any) -> Any:
    """A graph's own leaves the random state to the backend, so backward would draw other dropout."""
    from torch.utils.checkpoint import checkpoint

    return checkpoint(
        body.forward, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


def _graph_modules(root: Any) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, torch.fx.GraphModule)]


class SettingGuard:
    """Makes compiled code depend on a setting, so that it is compiled again when that changes."""

    def __init__(self, name: str, read: Callable[[], object]) -> None:
        self._name, self._read = name, read

    def add(self) -> None:
        """Guard the frame that is being compiled, if there is one."""
        if (guards := self._guards()) is not None and not self.is_added():
            source = sys.modules[MODULE].source.GlobalStateSource()
            guards.add(source.make_guard(self._build))

    def is_added(self) -> bool:
        return any(guard.create_fn == self._build for guard in self._guards() or ())

    @staticmethod
    def _guards() -> Any:
        context = _tracing_context() if MODULE in sys.modules else None
        return None if context is None else context.guards_context.dynamo_guards

    def _build(self, builder: Any, guard: Any) -> None:
        expected = self._read()
        builder.add_python_lambda_leaf_guard_to_root(
            ["setting() == expected"],
            [f"{self._name} is {expected}"],
            closure_vars={"setting": self._read, "expected": expected},
        )
