"""Rules about names and types in the source, which import-linter cannot express."""

import ast
import graphlib
import re

import pytest
import torch
from helpers import ROOT, command, needs

SOURCE = ROOT / "src"
PACKAGE = SOURCE / "mpsshim"
TREES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(SOURCE.rglob("*.py"))}

PRIVATE_TORCH_NAMES_ALLOWED = {
    "patches/built_in.py": {"torchdiffeq._impl"},
    "patching/proxies.py": {"torch.jit._builtins", "_find_builtin", "_register_builtin"},
    "patching/warning_frames.py": {"torch._dynamo", "_recompile_re"},
}
# Private names of Python and of the patched libraries, and those that our own classes define.
NOT_TORCHS = re.compile(
    r"_(exit|getframe|current_frames|initializing|showwarnmsg|bootstrap_inner|replace|asdict|fields"
    r"|at_fork_reinit|shutdown|add|awaited|log_z|cholesky|self_\w+)"
)
TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "wrap", "wrap_if_present", "set"}


def outside(folder):
    return {
        path.relative_to(PACKAGE).as_posix(): tree
        for path, tree in TREES.items()
        if path.is_relative_to(PACKAGE) and not path.is_relative_to(PACKAGE / folder)
    }


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_path(path):
    return bool(re.fullmatch(r"torch[\w.:]*", path)) and any(
        map(is_private, re.split("[.:]", path))
    )


def strings(nodes):
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def private_torch_names(tree):
    names, paths = [], strings(ast.walk(tree))
    tensor_names = {name for name in dir(torch.Tensor) if is_private(name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names.append(node.attr)
        elif isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call):
            if ast.unparse(node.func).rpartition(".")[2] in TAKE_A_NAME:
                names += strings(node.args[1:2])
        elif isinstance(node, ast.Set):  # a table of a tensor's attributes
            names += tensor_names.intersection(strings(node.elts))
    found = {name for name in names if is_private(name) and not NOT_TORCHS.fullmatch(name)}
    return found | set(filter(is_private_path, paths))


def narrowing_decisions(tree):
    """Expressions that name a double dtype beside its single one, or choose a single by a double."""
    double = re.compile(r"torch\.(float64|double|complex128|cdouble)\b|\bDOUBLES\b")
    single = re.compile(r"torch\.(float32|float|complex64|cfloat)\b|\.c?float\(\)")
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            pairs = [
                (key, [value]) for key, value in zip(node.keys, node.values, strict=True) if key
            ]
        elif isinstance(node, ast.If):
            pairs = [(node.test, node.body + node.orelse)]
        elif isinstance(node, ast.IfExp):
            pairs = [(node.test, [node.body, node.orelse])]
        else:
            pairs = []
        for cause, effects in pairs:
            if double.search(ast.unparse(cause)):
                found += filter(single.search, map(ast.unparse, effects))
        is_table = isinstance(node, ast.Attribute) and node.attr in ("stand_in", "_NARROW")
        if is_table or (isinstance(node, ast.ImportFrom) and "narrowing" in ast.unparse(node)):
            found.append(ast.unparse(node))
    return found


def implementation(tree):
    """The statements that an `__init__.py` may not hold."""

    def is_allowed(node):
        if isinstance(node, ast.FunctionDef):
            return node.name in ("apply", "unneeded", "probe")
        if isinstance(node, ast.Assign):  # the list of a patch's modules, and the sum of their rows
            return ast.unparse(node.targets[0]) in ("_JOBS", "ROWS")
        is_docstring = isinstance(node, ast.Expr) and strings([node.value])
        return is_docstring or isinstance(node, (ast.Import, ast.ImportFrom))

    return [ast.unparse(node).partition("\n")[0] for node in tree.body if not is_allowed(node)]


def locks_and_fork_hooks(tree):
    """Uses of what `base/locks.py` stands in for. A fork can leave any of these locks held."""
    raw = {"Lock", "RLock", "Condition", "Semaphore", "allocate_lock", "register_at_fork"}
    names = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    names += [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]
    return raw.intersection(names)


def test_no_package_has_its_implementation_in_its_init():
    """The top one is the public interface, and defines what IPython looks for."""
    found = {
        name: implementation(tree)
        for name, tree in outside("__init__.py").items()
        if name.endswith("__init__.py")
    }
    assert not {name: statements for name, statements in found.items() if statements}


def test_locks_and_fork_hooks_come_from_one_module():
    found = {name: locks_and_fork_hooks(tree) for name, tree in outside("base/locks.py").items()}
    assert not {name: names for name, names in found.items() if names}


def test_private_torch_names_are_only_in_the_pytorch_package():
    found = {name: private_torch_names(tree) for name, tree in outside("pytorch").items()}
    assert {name: names for name, names in found.items() if names} == PRIVATE_TORCH_NAMES_ALLOWED


def test_only_dtypes_says_what_stands_in_for_float64():
    found = {name: narrowing_decisions(tree) for name, tree in outside("dtypes").items()}
    assert not {name: decisions for name, decisions in found.items() if decisions}


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (private_torch_names, "torch._C.foo()"),
        (private_torch_names, "from torch._ops import OpOverload"),
        (private_torch_names, "from torch.utils import _pytree"),
        (private_torch_names, "op._schema"),
        (private_torch_names, "getattr(t, '_base', None)"),
        (private_torch_names, "edits.wrap(nn.Module, '_apply', f)"),
        (private_torch_names, "sys.modules['torch._dynamo']"),
        (narrowing_decisions, "{torch.float64: torch.float32}"),
        (narrowing_decisions, "t.float() if t.dtype is torch.float64 else t"),
        (narrowing_decisions, "if dtype in DOUBLES: dtype = torch.float32"),
        (narrowing_decisions, "from mpsshim.dtypes.narrowing import stand_in"),
        (implementation, "def _helper(): pass"),
        (implementation, "TABLE = {}"),
        (locks_and_fork_hooks, "lock = threading.Lock()"),
        (locks_and_fork_hooks, "from threading import RLock"),
        (locks_and_fork_hooks, "os.register_at_fork(after_in_child=f)"),
    ],
)
def test_the_rules_see_what_they_forbid(rule, code):
    assert rule(ast.parse(code))


def test_no_import_closes_a_circle_even_inside_a_function():
    modules = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in TREES
    }

    def imported(path):
        for node in ast.walk(TREES[path]):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(SOURCE).parts[: -node.level] if node.level else ()
                base = ".".join([*package, *filter(None, [node.module])])
                for name in (f"{base}.{alias.name}" for alias in node.names):
                    yield name if name in modules else base
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                yield from strings(node.args[:1])

    graph = {name: set(imported(path)) & set(modules) for name, path in modules.items()}
    assert "mpsshim.dtypes.widening_mode" in graph["mpsshim.dtypes.float64_on_cpu"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


PLANTED_IN = """
from collections.abc import Callable
from mpsshim.base import settings
from mpsshim.patching.edits import Edits
from mpsshim.pytorch.internals import OpOverload, schema_of
from mpsshim.recording import events

def takes_more(original: Callable[[int], None], /, a: int, extra: int) -> None: ...

def planted(edits: Edits, op: OpOverload, original: Callable[[int, int], None]) -> None:
"""
# Each bug, and what mypy must say of it.
PLANTED = {
    'edits.record("workarond", "")': "workarond",
    'events.record("", "cpu", "", origin="requsted")': "requsted",
    'print(settings.mode("") == "atuo")': "atuo",
    "print(op._shema)": "_shema",
    "print(schema_of(op).nme)": "nme",
    'edits.wrap(op, "", takes_more)': '"wrap"',
    "original(1)": "Too few",
}


@needs("mypy")
@pytest.mark.installation
@pytest.mark.slow
def test_mypy_catches_planted_bugs(tmp_path):
    planted = tmp_path / "planted.py"
    planted.write_text(PLANTED_IN + "".join(f"    {bug}\n" for bug in PLANTED), "utf-8")
    errors = command("-m", "mypy", "src", planted, cwd=ROOT, status=1, MPSSHIM_SIMULATE=None).stdout
    missed = [
        bug
        for line, (bug, said) in enumerate(PLANTED.items(), start=PLANTED_IN.count("\n") + 1)
        if not re.search(rf"planted.py:{line}: error: .*{said}", errors)
    ]
    assert not missed, errors
