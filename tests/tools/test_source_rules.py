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
    "patching/proxies.py": {"torch.jit._builtins", "_find_builtin", "_register_builtin"},
    "patching/warning_frames.py": {"torch._dynamo", "_recompile_re"},
}
# Private names of Python and of the patched libraries, and those that our own classes define.
NOT_TORCHS = re.compile(
    r"_(getframe|current_frames|initializing|showwarnmsg|bootstrap_inner|replace|asdict|fields"
    r"|log_z|cholesky|self_\w+)"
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


# The file, its right text, the bug, and what mypy must say.
PLANTED = (
    ("ops/pinning.py", 'record("workaround"', 'record("workarond"', "workarond"),
    ("ops/cpu_fallback.py", "seconds=seconds", 'seconds=seconds, origin="requsted"', "requsted"),
    ("runtime/manager.py", 'mode == "auto"', 'mode == "atuo"', "atuo"),
    ("ops/decompositions.py", "schema_of(op).name", "op._shema.nme", "_shema"),
    ("patches/grad_scaler.py", "/, optimizer: Any)", "/, optimizer: Any, extra: int)", '"wrap"'),
    ("patches/cuda/training.py", "load(optimizer, state_dict)", "load(state_dict)", "Too few"),
)


@needs("mypy")
@pytest.mark.installation
def test_mypy_catches_planted_bugs(tmp_path):
    options = []
    for index, (name, right, wrong, _) in enumerate(PLANTED):
        text, planted = (PACKAGE / name).read_text("utf-8"), tmp_path / f"{index}.py"
        assert right in text, f"plant this bug elsewhere: {name} no longer has {right}"
        # The added comment changes the size, without which mypy would trust its cache.
        planted.write_text(text.replace(right, wrong, 1) + "#" * 1000, "utf-8")
        options += ["--shadow-file", f"src/mpsshim/{name}", planted]
    errors = command("-m", "mypy", *options, cwd=ROOT, status=1, MPSSHIM_SIMULATE=None).stdout
    missed = [
        wrong
        for name, _, wrong, said in PLANTED
        if not re.search(rf"{name}:\d+: error: .*{said}", errors)
    ]
    assert not missed, errors
