"""Every private torch name that the shim uses, looked up once and named for its purpose.

Each belongs to a part of the shim. When a release drops a name, that part is left out and
`status()` says so: code that installs a part goes through `require` or `optional`.
"""

import contextlib
import ctypes
import functools
import gc
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from mpsshim.patching.edits import Edits
from mpsshim.patching.rebinding import further_rebinders

Part = Literal[
    "conversions",
    "Python kernels",
    "backward passes",
    "the precision check",
    "checkpoints",
    "TorchScript",
    "vmap",
    "dispatch modes",
    "decompositions",
    "other packages' ops",
    "private functions",
    "generators",
    "containers",
    "the default device",
    "the identity of wrapped functions",
    "exact float64",
    "exact float64 in torch.func",
    "exact float64 in torch.compile",
    "torch.compile",
    "worker processes",
    "distributed",
]
Place = tuple[Any, str]  # an owner, and the name under which it holds a function to be wrapped

if TYPE_CHECKING:
    from torch._C import DispatchKey as DispatchKey
    from torch._C import FunctionSchema as FunctionSchema
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = type(torch.ops.aten.add.Tensor)

LOOKED_UP: dict[str, Part] = {}  # each name's path under `torch`, and the part that needs it
_absent: dict[Part, str] = {}


class MissingInternal(RuntimeError):
    """This torch lacks a private name that a part of the shim needs."""


class _Missing:
    """Stands for an absent name, so that importing a module that mentions it does not fail."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> "_Missing":
        if name == "__wrapped__":
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise MissingInternal(f"this torch has no torch.{self._path}")


def require(*parts: Part) -> None:
    """Raise unless torch has all that these parts need."""
    for part in parts:
        if part in _absent:
            raise MissingInternal(f"this torch has no torch.{_absent[part]}")


def has(part: Part) -> bool:
    return part not in _absent


def optional(edits: Edits, part: Part, install: Callable[[Edits], object] | None = None) -> None:
    """Install a part that a patch can do without, or note why it is left out."""
    if not has(part):
        edits.lose(part, f"this torch has no torch.{_absent[part]}")
    elif install is not None:
        edits.optional(part, install)


def find(part: Part, path: str, fallback: object = None) -> Any:
    """The object at `module:attributes` under `torch`."""
    module, _, attributes = path.partition(":")
    dotted = f"{module}.{attributes}".lstrip(".")
    LOOKED_UP[dotted] = part
    try:
        return pkgutil.resolve_name(f"{f'torch.{module}'.rstrip('.')}:{attributes}")
    except (AttributeError, ImportError):
        _absent.setdefault(part, dotted)
        return _Missing(dotted) if fallback is None else fallback


def place(part: Part, path: str) -> Place:
    """Where the function at this path is kept."""
    found, (module, _, attributes) = find(part, path), path.partition(":")
    owner, _, name = attributes.rpartition(".")
    if isinstance(found, _Missing):
        return found, name
    return pkgutil.resolve_name(f"{f'torch.{module}'.rstrip('.')}:{owner}"), name


# Conversions

TensorBase: Any = Tensor.__base__
plain_to: Callable[..., Tensor] = TensorBase.to  # `Tensor.to` without any wrapper
PARSE_TO = place("conversions", ":_C._nn._parse_to")
without_torch_function = find("conversions", ":_C.DisableTorchFunction", contextlib.nullcontext)
COPY_EACH = place("conversions", ":_foreach_copy_")
CONVERT_STATE = place("conversions", "nn:Module._apply")[1]


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format in the arguments of `Module.to`."""
    parsed: tuple[Any, Any, bool, Any] = getattr(*PARSE_TO)(*args, **kwargs)
    return parsed


def convert_state(module: nn.Module, convert: Callable[[Tensor], Tensor], **options: bool) -> Any:
    """Replace a module's parameters, gradients and buffers, keeping each parameter's identity."""
    return getattr(module, CONVERT_STATE)(convert, **options)


def base_of(t: Tensor) -> Tensor:
    """The tensor that `t` is a view of, or else `t`."""
    base: Tensor | None = getattr(t, "_base", None)
    return t if base is None else base


def version_of(t: Tensor) -> int:
    """How often a tensor has been written in place. Inference tensors keep no count."""
    return 0 if t.is_inference() else getattr(t, "_version", 0)


# Looking at a tensor's values

_is_transformed = find("the precision check", ":_C._functorch.is_functorch_wrapped_tensor")
_is_functional = find("the precision check", ":_is_functional_tensor")
# Forward mode's zeros, which have no memory.
is_zero_tensor = find("the precision check", ":Tensor._is_zerotensor", lambda t: False)
_tracing_state = find("the precision check", ":_C._get_tracing_state")
_transforms_active = find("the precision check", ":_C._are_functorch_transforms_active")
_dispatch_modes = find("the precision check", ":_C._len_torch_dispatch_stack")
_is_excluded = find("the precision check", ":_C._dispatch_tls_is_dispatch_key_excluded")
_fake_mode = find("the precision check", "_guards:active_fake_mode")
find("the precision check", "autograd.forward_ad:_current_level")
without_dispatch_modes = find(
    "the precision check", ":_C._DisableTorchDispatch", contextlib.nullcontext
)
_IS_BLIND = not has("the precision check")


def hides_values(t: Tensor) -> bool:
    """Whether `t` belongs to a `torch.func` transform or to the compiler, or that is unknown."""
    return _IS_BLIND or bool(_is_transformed(t) or _is_functional(t))


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or a fake mode would record, or refuse, a look at values."""
    return _IS_BLIND or bool(_tracing_state() or (_dispatch_modes() and _fake_mode()))


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be under way."""
    return _IS_BLIND or bool(_transforms_active()) or forward_ad._current_level >= 0


def is_plain(t: Tensor) -> bool:
    """Whether `t` is a dense tensor that is only its values: no subclass, trace, transform or mode."""
    return not (
        _IS_BLIND
        or type(t) is not Tensor
        or t.layout is not torch.strided
        or t.is_nested
        or (_dispatch_modes() and not _is_excluded(Key.Python))
        or _tracing_state()
        or _is_transformed(t)
        or _is_functional(t)
        or forward_ad._current_level >= 0
    )


# The dispatcher

Key = find("Python kernels", ":_C.DispatchKey")
KeySet = find("Python kernels", ":_C.DispatchKeySet")
new_library = find("Python kernels", ":_C._dispatch_library")
is_op = find("Python kernels", ":_C._dispatch_has_kernel")
has_kernel = find("Python kernels", ":_C._dispatch_has_kernel_for_dispatch_key")
ops_with_kernel = find("Python kernels", ":_C._dispatch_get_registrations_for_dispatch_key")
all_ops = find("Python kernels", ":_C._dispatch_get_all_op_names")
exclude_key = find("Python kernels", ":_C._SetExcludeDispatchKeyGuard")
schemas_of = find("Python kernels", ":_C._jit_get_schemas_for_operator", lambda name: [])
all_schemas = find("Python kernels", ":_C._jit_get_all_schemas")
find("Python kernels", ":ops.aten.add.Tensor._schema")
find("Python kernels", "_ops:OpOverload.decompose")
find("Python kernels", ":ops.aten.add.Tensor._handle")
OP_LOOKUP = place("other packages' ops", "_ops:_OpNamespace.__getattr__")
decompositions = find("decompositions", "_decomp:decomposition_table", {})


def schema_of(op: OpOverload) -> "FunctionSchema":
    return op._schema


def redispatcher(op: OpOverload, key: "DispatchKey") -> Callable[..., Any]:
    """What the dispatcher runs for a key. It costs less than `kernel_for`, but takes no alias key."""
    return functools.partial(op._handle.redispatch_boxed, KeySet(key))


def kernel_for(op: OpOverload, key: "DispatchKey") -> Callable[..., Any]:
    """The kernel that an op has for one dispatch key."""
    return functools.partial(op._op_dk, key)


# Autograd

BACKWARD_ENGINE = place("backward passes", "autograd:_engine_run_backward")
include_key = find("backward passes", ":_C._IncludeDispatchKeyGuard")
parse_key = find("backward passes", ":_C._dispatch_key_parse")
_higher_order_ops = find("backward passes", "_ops:_higher_order_ops")
_skipped_keys = find("backward passes", "_ops:_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
_graph_task = find("backward passes", ":_C._current_graph_task_id", lambda: -1)


def skip_in_higher_order_ops(edits: Edits, key: "DispatchKey") -> None:
    """Make `torch.cond` and its kin, which dispatch in Python, pass over a key."""
    _skipped_keys.append(key)
    edits.on_undo(lambda: _skipped_keys.remove(key))
    for op in list(_higher_order_ops.values()):
        op.fallthrough(key)


def is_in_backward() -> bool:
    return bool(_graph_task() >= 0)


# Dispatch modes

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    DispatchMode = find("dispatch modes", "utils._python_dispatch:TorchDispatchMode", object)
current_mode = find("dispatch modes", "utils._python_dispatch:_get_current_dispatch_mode")
count_modes = find("dispatch modes", ":_C._len_torch_dispatch_stack")
push_mode = find("dispatch modes", ":_C._push_on_torch_dispatch_stack")
pop_mode = find("dispatch modes", ":_C._pop_torch_dispatch_stack")


class LightDispatchMode(DispatchMode):
    """A dispatch mode whose first use does not import the compiler."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Checkpoints

REBUILD_TENSOR = place("checkpoints", "_utils:_rebuild_tensor")
REBUILD_TENSOR_WITH_DTYPE = place("checkpoints", "_utils:_rebuild_tensor_v3")
LOAD_OLD_FORMAT = place("checkpoints", "serialization:_legacy_load")
_allowed_globals = find("checkpoints", "_weights_only_unpickler:_get_allowed_globals")
typed_storage = find("checkpoints", ":Tensor._typed_storage")


def untyped(storage: Any) -> torch.UntypedStorage:
    """The bytes of a typed storage, without the warning that its public method gives."""
    raw: torch.UntypedStorage = storage._untyped_storage
    return raw


def forget_allowed_globals() -> None:
    """Make `weights_only` loading look its functions up again, so that it finds the wrapped ones."""
    _allowed_globals.cache_clear()


# Functions that torch's own Python code calls by a private name

NATIVE_FUNCTIONS = find("private functions", ":_VF", torch)
NATIVE_NN_FUNCTIONS = find("private functions", ":_C._nn", nn.functional)
PACK_SEQUENCE = place("private functions", ":_VF._pack_padded_sequence")

_native_table = find("the identity of wrapped functions", ":_C._VariableFunctionsClass")


def _replace_native_function(name: str, old: object, new: Any) -> None:
    """Replace a function in torch's extension type, which Python offers no way to assign to.

    torch hands `__torch_function__` the entry there, and `torch.sum` is a copy of that entry.
    Unless both are replaced, `func is torch.sum` and `node.target is torch.sum` are false.
    """
    if getattr(_native_table, name, None) is old and getattr(torch, name, None) is new:
        (entries,) = gc.get_referents(vars(_native_table))  # the dict behind the read-only view
        entries[name] = staticmethod(new)  # type: ignore[arg-type]
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(_native_table))


further_rebinders.append(_replace_native_function)

# The rest

pytree_nodes = find("containers", "utils._pytree:SUPPORTED_NODES", {})
mps_generator = find("generators", "mps:_get_default_mps_generator")
DEFAULT_DEVICE_CONTEXT = place("the default device", "utils._device:DeviceContext.__init__")
device_constructors = find("the default device", "utils._device:_device_constructors", set)
NO_TORCH_FUNCTION = nn.Parameter.__torch_function__  # what a subclass sets in order to opt out
HOOKS_ATTRIBUTE = "_backward_hooks"
SCALER_SCALE = "_scale"  # read only from releases that are finished: those before 2.8


def compiler_tensor_class() -> Any:
    """The tensor subclass that `torch.compile` traces with; None if this torch has another."""
    with contextlib.suppress(AttributeError, ImportError):
        return pkgutil.resolve_name("torch._subclasses.functional_tensor:FunctionalTensor")
    return None
