"""Read TorchScript's graphs and module state. Its private names are looked up as in `internals.py`."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import LightDispatchMode, OpOverload, find, place

Path = tuple[str, ...]  # of an attribute, from the module that owns a method
Node = Any  # of a graph
Value = Any

CLASSES = [find("TorchScript", ":_C.ScriptFunction"), find("TorchScript", ":_C.ScriptMethod")]
DEEPCOPY = place("TorchScript", "jit:RecursiveScriptModule.__deepcopy__")
_module_contents = find("TorchScript", ":_C._jit_debug_module_iterators")
_parse_schema = find("TorchScript", ":_C.parse_schema")
_takes_numbers = find("TorchScript", ":_C._should_allow_numbers_as_tensors")
unoptimized = functools.partial(find("TorchScript", "jit:optimized_execution"), False)
_has_new_fuser = find("TorchScript", ":_C._jit_texpr_fuser_enabled")
_swap_new_executor = find("TorchScript", ":_C._jit_set_profiling_executor")

DOUBLE_CODES = (7, 10)  # in a graph a dtype is a number; these are float64 and complex128
_OPAQUE_CALLS = ("prim::CallMethod", "prim::fork", "prim::ModuleContainerIndex")
_ALWAYS_DOUBLE = ("aten::float_power", "aten::float_power_")


@dataclasses.dataclass
class Facts:
    """What a function's graph shows of the dtypes and devices that a call can involve."""

    names_mps: bool = False
    names_double: bool = False  # for a tensor that it has not itself moved to the CPU
    works_on_cpu: bool = False
    takes_dtype: bool = False  # from an argument or an attribute
    constants: list[Tensor] = dataclasses.field(default_factory=list)
    attributes: list[Path] = dataclasses.field(default_factory=list)  # that it reads or sets
    cpu_results: tuple[bool, ...] = ()  # for each result, whether it was moved to the CPU


_known: "weakref.WeakKeyDictionary[Any, Facts | None]" = weakref.WeakKeyDictionary()


def facts_of(script: Any) -> Facts | None:
    """What a script's graph shows; None for a method that is written in C++, and so has none."""
    try:
        return _known[script]
    except KeyError:
        return _known.setdefault(script, _read_graph(script))
    except TypeError:  # it cannot be weakly referenced
        return _read_graph(script)


def _read_graph(script: Any) -> Facts | None:
    try:
        graph = script.inlined_graph
    except RuntimeError:
        return None
    return _Reader(graph, owner_of(script)).facts


@contextlib.contextmanager
def legacy_fuser() -> Iterator[None]:
    before = _swap_new_executor(False)
    try:
        yield
    finally:
        _swap_new_executor(before)


def uses_legacy_fuser() -> bool:
    """Whether the program has chosen it, or its executor, which can be read only by setting it."""
    has_new_executor = _swap_new_executor(True)
    _swap_new_executor(has_new_executor)
    return not (has_new_executor and _has_new_fuser())


def owner_of(script: Any) -> Any:
    """The module or object of a method; None for a function."""
    return script.owner if isinstance(script, CLASSES[1]) else None


def compiled_module(module: torch.nn.Module) -> Any:
    return module._c


def attributes_of(owner: Any) -> dict[Path, Any]:
    """All attributes of a compiled module and of its submodules."""
    found = _module_contents(owner)["named_attributes_r"]
    return {tuple(name.split(".")): value for name, value in found}


def read(owner: Any, path: Path) -> Any:
    for name in path:
        owner = owner.getattr(name)
    return owner


def write(owner: Any, path: Path, value: Any) -> None:
    read(owner, path[:-1]).setattr(path[-1], value)


class ScriptMode(LightDispatchMode):
    """A dispatch mode for the ops that the interpreter calls. A subclass gives `run`."""

    def __init__(self) -> None:
        super().__init__()
        self._error: Exception | None = None

    def run(self, op: OpOverload, args: operands.Args, kwargs: operands.Kwargs) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            if not _takes_numbers(operands.name_of(op).removeprefix("aten::")):
                args = operands.with_numbers_as_tensors(op, args)  # a trace's scalar constants
            return self.run(op, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        """Add the message of an op's error, which the interpreter drops if it came through Python."""
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        cause, self._error = self._error, None
        if isinstance(error, RuntimeError) and cause is not None and str(cause) not in str(error):
            raise RuntimeError(f"{str(error).rstrip()} {cause}") from cause


class _Reader:
    """Goes through a graph's nodes once, in order."""

    def __init__(self, graph: Any, owner: Any) -> None:
        self.facts = Facts()
        self._on_cpu: set[int] = set()
        self._modules: dict[int, Path] = {}
        if owner is not None:
            self._modules[next(graph.inputs()).unique()] = ()
        nodes = list(_nodes(graph))
        for node in nodes:
            self._read_constant(node)
            self._read_attribute(node)
            self._follow_moves_to_cpu(node)
            self._read_dtypes(node)
        if owner is not None and any(node.kind() in _OPAQUE_CALLS for node in nodes):
            self.facts.attributes += attributes_of(owner)
        self.facts.attributes = list(dict.fromkeys(self.facts.attributes))
        results = list(graph.outputs())
        if len(results) == 1 and results[0].node().kind() == "prim::TupleConstruct":
            results = list(results[0].node().inputs())
        self.facts.cpu_results = tuple(value.unique() in self._on_cpu for value in results)

    def _read_constant(self, node: Node) -> None:
        if node.kind() == "prim::Constant":
            value = _constant(node.output())
            self.facts.names_mps |= operands.names_mps(value)
            self.facts.constants += operands.tensors(value)

    def _read_attribute(self, node: Node) -> None:
        if node.kind() not in ("prim::GetAttr", "prim::SetAttr"):
            return
        module = self._modules.get(node.inputsAt(0).unique())
        if module is None:
            return
        path = (*module, node.s("name"))
        if node.kind() == "prim::GetAttr" and _is_module(node.output()):
            self._modules[node.output().unique()] = path
        else:
            self.facts.attributes.append(path)

    def _follow_moves_to_cpu(self, node: Node) -> None:
        """Note the values that come from `x.cpu()` or `x.to("cpu")`, and from nothing else.

        A trace records a hosted tensor's crossings too, but always with `copy=True`.
        """
        given = _arguments(node)
        device = given.get("device")
        if node.kind() == "aten::cpu":
            is_on_cpu = True
        elif device is not None and device.type().kind() != "NoneType":
            is_move = node.kind() == "aten::to" and not _constant(given["copy"])
            is_on_cpu = is_move and _constant(device) == operands.CPU
        else:
            inputs = [value for value in node.inputs() if _may_be_device_data(value)]
            is_on_cpu = bool(inputs) and all(value.unique() in self._on_cpu for value in inputs)
        if is_on_cpu:
            self._on_cpu.update(value.unique() for value in node.outputs())

    def _read_dtypes(self, node: Node) -> None:
        if any(value.unique() in self._on_cpu for value in node.outputs()):
            self.facts.works_on_cpu = True
            return
        self.facts.names_double |= node.kind() in _ALWAYS_DOUBLE
        for name, value in _arguments(node).items():
            if name.endswith("dtype"):
                self._find_origins(value, set())

    def _find_origins(self, dtype: Value, seen: set[int]) -> None:
        """Follow a dtype back through branches and containers to where it comes from."""
        node = dtype.node()
        if dtype.unique() in seen or node.kind() == "prim::dtype":
            return
        seen.add(dtype.unique())
        if node.kind() == "prim::Constant":
            self.facts.names_double |= _constant(dtype) in DOUBLE_CODES
        elif node.kind() in ("prim::Param", "prim::GetAttr"):
            self.facts.takes_dtype = True
        else:
            of_branches = (value for block in node.blocks() for value in block.outputs())
            for value in (*node.inputs(), *of_branches):
                if not _holds(value.type(), "TensorType") and _holds(value.type(), "IntType"):
                    self._find_origins(value, seen)


def _nodes(block: Any) -> Iterator[Node]:
    for node in block.nodes():
        for inner in node.blocks():
            yield from _nodes(inner)
        if node.kind() == "prim::fork":
            yield from _nodes(node.g("Subgraph"))
        yield node


def _arguments(node: Node) -> dict[str, Value]:
    """An op's inputs by their names in its schema."""
    if not node.kind().startswith("aten::"):
        return {}
    return dict(zip(_argument_names(node.schema()), node.inputs(), strict=False))


@functools.cache
def _argument_names(schema: str) -> list[str]:
    try:
        return [argument.name for argument in _parse_schema(schema).arguments]
    except RuntimeError:  # the node has no schema
        return []


def _constant(value: Value) -> Any:
    """The value of a constant; None for anything else, and for a function or an object."""
    is_data = value.type().kind() not in ("FunctionType", "ClassType", "EnumType")
    return value.toIValue() if is_data and value.node().kind() == "prim::Constant" else None


def _is_module(value: Value) -> bool:
    return bool(value.type().kind() == "ClassType")


def _may_be_device_data(value: Value) -> bool:
    """Whether a value has a say in an op's device. A trace's Python numbers, as tensors, do not."""
    constant = _constant(value)
    is_number = isinstance(constant, Tensor) and not constant.dim()
    return _holds(value.type(), "TensorType") and not is_number


def _holds(kind: Any, name: str) -> bool:
    """Whether a type is the named one, or a container of it."""
    return kind.kind() == name or any(_holds(inner, name) for inner in kind.containedTypes())
