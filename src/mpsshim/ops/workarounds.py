"""Work around faulty kernels. A row gives the op, the condition, the versions and the remedy."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import has_torch_function

from mpsshim.base import versions
from mpsshim.ops import cpu_fallback, cpu_forms, refusals
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, kernels, operands
from mpsshim.pytorch.internals import Key, OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.pytorch.private_calls import is_jit_tracing, untraced
from mpsshim.recording import events

Version = tuple[int, int]  # major, minor


@dataclasses.dataclass(slots=True)
class Call:
    """One call of an op or function. `native` is what would have run."""

    name: str  # of the op, as `aten::linear`, for a function too
    function: Any
    native: Any
    args: Args
    kwargs: Kwargs
    named: Kwargs = dataclasses.field(init=False)  # the arguments, by their names in the schema

    @property
    def op(self) -> OpOverload:
        """The overload that is called or, for a function, the main one of its name."""
        is_op = isinstance(self.function, OpOverload)
        return self.function if is_op else kernels.resolve(kernels.main_overload(self.name))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Kwargs:
            """Fill `named` at its first use. A property would cost a call at every use."""
            if name != "named":
                raise AttributeError(name)
            self.named = operands.bind(self.op, self.args, self.kwargs)
            return self.named

    @property
    def is_in_place(self) -> bool:
        return _is_in_place(operands.name_of(self.function))

    def deliver(self, results: Any) -> Any:
        """Return results as the op would: in place, in its `out=` tensors, or as they are."""
        outputs = operands.outputs(self.function, self.args, self.kwargs)
        if not (targets := self.args[:1] if self.is_in_place else outputs):
            return results
        written = tuple(map(operands.write, targets, operands.tensors(results)))
        return written if len(written) > 1 else written[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Workaround:
    """One known fault, and what to do about it. CONTRIBUTING.md says how to choose its form."""

    name: str  # the fault's name in the simulator; several are separated by spaces
    fault: str
    link: str
    ops: str = ""  # intercepted in the dispatcher
    functions: str = ""  # paths under `torch`, wrapped in Python: cheaper, but backward is missed
    precheck: Callable[..., bool] | None = None  # a very cheap test of a function's own arguments
    when: Callable[[Call], bool] | None = None  # asked after the precheck; by default, always
    remedy: Callable[[Call], Any] | None = None  # by default, the call runs on the CPU
    retried: bool = False  # instead of those three: make the call, and repair a refusal
    hook: Callable[[Edits], None] | None = None  # or: join the wrappers of `to` and `copy_`
    torch: str = ""
    macos_from: Version | None = None
    macos_below: Version | None = None
    above_autograd: bool = False  # for a composite op that has a kernel of its own on MPS
    records_itself: bool = False  # its remedy may turn out to have nothing to repair
    about_strides: bool = False  # torch 2.4 then acts as on macOS 14: it has no strided path

    def __post_init__(self) -> None:
        """Refuse a row of which some part could never act."""
        forms = (self.precheck or self.when or self.remedy, self.retried, self.hook)
        mistakes = {
            "names neither ops nor functions": not (self.ops or self.functions),
            "must be only one of avoided, retried and hooked": sum(map(bool, forms)) > 1,
            "has ops, which neither a precheck nor a hook serves": self.ops
            and (self.precheck or self.hook),
            "has functions, which need a precheck or a `when`": self.functions
            and not (self.precheck or self.when or self.retried or self.hook),
        }
        if mistake := next(filter(mistakes.get, mistakes), None):
            raise ValueError(f"the row {self.name} {mistake}")

    def is_needed(self, machine: tuple[Version, Version] | None = None) -> bool:
        """Whether this machine has the fault, or a Mac with these releases of torch and macOS."""
        release = "{}.{}.0".format(*machine[0]) if machine else versions.version_of("torch")

        def reaches(macos: Version) -> bool:
            if self.about_strides and macos >= (15, 0) and versions.matches(release, "<2.5"):
                return False
            return machine[1] >= macos if machine else versions.macos_at_least(*macos)

        return (
            versions.matches(release, self.torch)
            and (self.macos_from is None or reaches(self.macos_from))
            and (self.macos_below is None or not reaches(self.macos_below))
        )


def install(edits: Edits, rows: Iterable[Workaround]) -> list[Workaround]:
    """Apply the rows that this machine needs or, if the patch is `on`, all; and return them."""
    internals.optional(edits, "Python kernels")
    needed = [row for row in rows if edits.forced or row.is_needed()]
    if internals.has("Python kernels"):
        _intercept(edits, [row for row in needed if row.ops])
    for row in needed:
        if row.hook:
            internals.optional(edits, "conversions", row.hook)
        else:
            for path in row.functions.split():
                _guard_of(path).serve(edits, row)
    return needed


def functions_named(*names: str) -> str:
    """Each as a function, a method and an in-place method, where torch has that form."""
    forms = ((torch, "{}"), (torch.Tensor, "{}"), (torch.Tensor, "{}_"))
    return " ".join(
        ("" if owner is torch else "Tensor.") + form.format(name)
        for name in names
        for owner, form in forms
        if hasattr(owner, form.format(name))
    )


def overloads_of(ops: str) -> list[str]:
    """The overloads to intercept: one that is named, those with a CPU kernel, or the composites."""
    found = []
    for op in ops.split():
        names = [f"aten::{op}"] if "." in op else kernels.overloads(f"aten::{op}")
        own = [n for n in names if kernels.has_kernel(n, Key.CPU)]
        found += own or [n for n in names if not n.endswith(".out")]
    return found


def _intercept(edits: Edits, rows: list[Workaround]) -> None:
    """Give each overload one handler for all its rows, since each handler costs every call."""
    avoided: dict[str, list[Workaround]] = {}
    for row in rows:
        if not (names := overloads_of(row.ops)):
            edits.lose(row.fault, f"this torch has no op {row.ops}")
        for name in names:
            if row.retried:
                refusals.intercept(edits, name)
            else:
                avoided.setdefault(name, []).insert(0, row)
    for name, own in avoided.items():
        handler = functools.partial(_handle, edits.name, name.partition(".")[0], own)
        above_autograd = any(row.above_autograd for row in own)
        kernels.intercept(edits, name, handler, rank=1, above_autograd=above_autograd)


def _handle(
    patch: str,
    name: str,
    rows: list[Workaround],
    op: OpOverload,
    native: kernels.Native,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Apply the first row whose `when` holds. Its remedy goes on through the others."""
    call = Call(name, op, native, args, kwargs)
    call.named = operands.bind(op, args, kwargs)
    for row in rows:
        if row.when is None or row.when(call):
            if native is not None and (others := rows[rows.index(row) + 1 :]):
                call.native = functools.partial(_handle, patch, name, others, op, native)
            return _remedy(row, patch, call)
    if native is None:
        return cpu_fallback.on_cpu(op, args, kwargs, patch, "no MPS kernel")
    return native(*args, **kwargs)


class Guard:
    """The one wrapper on a function, for the rows of every patch. Later rows are asked first."""

    def __init__(self, path: str) -> None:
        self.path, self.op = path, f"aten::{path.rpartition('.')[2].strip('_')}"
        self.use({})

    def use(self, rows: dict[Workaround, str]) -> None:
        """Take these rows, each with the name of its patch, in place of the earlier ones."""
        self.rows = rows
        self.prechecks = tuple(dict.fromkeys(row.precheck for row in rows if row.precheck))
        lacks_precheck = any(row.when and not row.precheck for row in rows)
        self.always_asks = lacks_precheck or _is_in_place(self.path)
        self.precheck = _always if self.always_asks else _any_of(self.prechecks)
        self.retrier = next((patch for row, patch in rows.items() if row.retried), None)

    def serve(self, edits: Edits, row: Workaround) -> None:
        """Add a row until `edits` are undone. The function is wrapped while there are rows."""
        if not self.rows:
            owner, _, name = f"torch.{self.path}".rpartition(".")
            self._edits = Edits(edits.name, late=edits.late, rank=edits.rank)
            first_use.deferred(self._edits).wrap(pkgutil.resolve_name(owner), name, self.call)
        self.use({**self.rows, row: edits.name})
        edits.on_undo(functools.partial(self._withdraw, row))

    def _withdraw(self, row: Workaround) -> None:
        self.use({other: patch for other, patch in self.rows.items() if other is not row})
        if not self.rows:
            self._edits.undo()

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call. An ordinary one enters nothing of ours but this and the prechecks."""
        if kwargs or has_torch_function(args) or is_jit_tracing():
            return self._call_with_care(function, args, kwargs)
        try:
            may_meet_a_fault = self.precheck(*args)
        except Exception:  # it is asked again there
            may_meet_a_fault = True
        if may_meet_a_fault:
            return self._call_with_care(function, args, kwargs)
        try:
            return function(*args)
        except refusals.ERRORS as error:
            if not self.retrier or not refusals.is_repairable_function(error, args, kwargs):
                raise
        return refusals.repair(self.retrier, function, function, args, kwargs)

    def _call_with_care(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """A call that `__torch_function__` will take is not prechecked until that handler makes it."""
        passed: tuple[Function, ...] = ()
        broken = None
        if self.prechecks and not has_torch_function((*args, *kwargs.values())):
            for test in self.prechecks:
                try:
                    if untraced(test, *args, **kwargs):
                        passed += (test,)
                except TypeError:  # a signature that it does not know, or that torch will refuse
                    pass
                except Exception:
                    broken = test
        if passed or self.always_asks or "out" in kwargs:  # a retry must save what is written
            passed = passed if passed and refusals.is_on_mps(args, kwargs) else ()
            rows = [r for r in self.rows if (r.precheck in passed if r.precheck else r.when)]
            return self._ask(rows, function, *args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except refusals.ERRORS as error:
            if not self.retrier or not refusals.is_repairable_function(error, args, kwargs):
                raise
        else:
            if broken and result is not NotImplemented and _are_real_on_mps(args, kwargs):
                broken(*args, **kwargs)  # torch took the arguments, so raise the precheck's error
            return result
        return refusals.repair(self.retrier, function, function, args, kwargs)

    def _ask(self, rows: list[Workaround], function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the last row whose `when` holds. Its remedy goes on through the earlier rows."""
        call = Call(self.op, function, function, args, kwargs)
        for index, row in reversed(list(enumerate(rows))):
            if row.when is None or untraced(row.when, call):
                call.native = functools.partial(self._ask, rows[:index], function)
                return _remedy(row, self.rows[row], call)
        if self.retrier and not refusals.is_floating_point(args, kwargs):
            return refusals.call(self.retrier, function, function, *args, **kwargs)
        return function(*args, **kwargs)


_guard_of = functools.cache(Guard)


def _always(*args: Any) -> bool:
    return True


def _any_of(tests: tuple[Function, ...]) -> Function:
    def any_holds(*args: Any) -> bool:
        for test in tests:  # noqa: SIM110 - a generator costs more
            if test(*args):
                return True
        return False

    return tests[0] if len(tests) == 1 else any_holds


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _are_real_on_mps(args: Args, kwargs: Kwargs) -> bool:
    return all(t.is_mps and operands.has_values(t) for t in operands.tensors((args, kwargs)))


def _remedy(row: Workaround, patch: str, call: Call) -> Any:
    if row.remedy is None or call.native is None:
        function = cpu_forms.of(call.function)
        return cpu_fallback.on_cpu(function, call.args, call.kwargs, patch, row.fault)
    result = row.remedy(call)
    if not row.records_itself:
        what = f"{call.name} worked around ({row.fault})"
        events.record(patch, "workaround", what, nbytes=operands.nbytes(result))
    return result
