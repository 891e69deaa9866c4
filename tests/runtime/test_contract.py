"""What every patch promises, whatever was imported or enabled before it. A new patch is covered."""

import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import json
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import needs, run
from packaging.specifiers import SpecifierSet

import mpsshim
from mpsshim.base import settings
from mpsshim.patches import BUILT_IN
from mpsshim.patching import edits as edits_module
from mpsshim.pytorch import kernels
from mpsshim.recording import events
from mpsshim.runtime import need

pytestmark = pytest.mark.installation

INSTALLED = [patch for patch in BUILT_IN if importlib.util.find_spec(patch.package)]
OF_TORCH = [patch for patch in BUILT_IN if patch.package == "torch"]
OF_LIBRARIES = [patch for patch in BUILT_IN if patch.package != "torch"]


def cases(groups):
    """One case for each tuple of patches, skipped where a library is absent."""
    return [
        pytest.param(
            *group, id="-".join(p.name for p in group), marks=needs(*(p.package for p in group))
        )
        for group in groups
    ]


each_patch = pytest.mark.parametrize("patch", cases(zip(BUILT_IN)))

# Prints each patch's state and its probe's error: as imported, then off, on, off and on again.
# One process imports torch and the libraries, and forks for each patch.
LIFE_CYCLES = """
    import importlib, json, os, sys, traceback

    def probe(patch):
        import mpsshim, mpsshim.events
        mpsshim.events.clear()
        try:
            importlib.import_module(patch["code"]).probe()
            error = None
        except Exception:
            error = traceback.format_exc()
        torch.set_default_device(None)
        return mpsshim.status()[patch["name"]].state, error

    def life_cycle(patch):
        if os.fork():
            assert os.wait()[1] == 0
            return
        os.environ[patch["variable"]] = "on"
        import mpsshim
        steps = [probe(patch)]
        for _ in range(2):
            mpsshim.disable()
            steps.append(probe(patch))
            mpsshim.enable(patch["name"])
            steps.append(probe(patch))
        print(json.dumps({patch["name"]: steps}), flush=True)
        os._exit(0)

    patches = json.loads(os.environ["PATCHES"])
    shim_first = os.environ["FIRST"] == "shim"
    for patch in patches:
        os.environ[patch["variable"]] = "on" if shim_first else "off"
    if shim_first:
        import mpsshim
        assert "torch" not in sys.modules
    import torch
    if not shim_first:
        import mpsshim_simulator
    torch.testing.assert_close(0, 0), torch.optim.SGD([torch.ones(1)])  # they import much
    of_torch = [patch for patch in patches if patch["target"] == "torch"]
    for patch in of_torch:
        life_cycle(patch)
    if shim_first:
        mpsshim.disable(*(patch["name"] for patch in of_torch))
    of_libraries = [patch for patch in patches if patch not in of_torch]
    for patch in of_libraries:
        importlib.import_module(patch["target"])
    assert shim_first == ("mpsshim" in sys.modules)
    for patch in of_libraries:
        life_cycle(patch)
"""


@pytest.fixture(scope="module", params=["shim", "library"])
def life_cycles(request):
    patches = [vars(p) | {"variable": settings.variable_of(p.name)} for p in INSTALLED]
    lines = run(LIFE_CYCLES, PATCHES=json.dumps(patches), FIRST=request.param).stdout.splitlines()
    return {k: v for line in lines if line.startswith("{") for k, v in json.loads(line).items()}


@pytest.mark.slow
@pytest.mark.simulator  # a Mac's GPU does not survive a fork
@pytest.mark.xdist_group("life cycles")
@each_patch
def test_on_off_and_on_again_whichever_is_imported_first(life_cycles, patch):
    steps = life_cycles[patch.name]
    assert [state for state, _ in steps] == ["applied", "disabled"] * 2 + ["applied"]
    assert [error for _, error in steps[::2]] == [None] * 3
    fails_unpatched = need.why_not_needed(patch) is None
    assert [error is not None for _, error in steps[1::2]] == [fails_unpatched] * 2


def describe(function):
    """A wrapper or a handler, in terms that do not change when it is made again."""
    if isinstance(function, functools.partial):
        bound = [getattr(arg, "fault", arg) for arg in function.args]
        return describe(function.func), *(arg for arg in bound if isinstance(arg, str))
    return function.__module__, function.__qualname__


def wrappers_of(handle):
    """The wrappers that a call passes through, outermost first."""
    chain, call = [], vars(type(handle))["__call__"].__func__
    while call is not handle.__wrapped__:
        *bound, inner = call.args  # functools.partial merges a partial that it is given
        chain.append(describe(functools.partial(call.func, *bound)))
        call = inner
    return chain


def changes():
    """Every wrapper and every Python kernel, in the order in which they are called."""
    wrapped = {key: wrappers_of(handle) for key, handle in edits_module._handles.items()}
    handled = {
        key: [describe(entry.handler) for entry in site.entries]
        for key, site in kernels._sites.items()
    }
    return {key: chain for key, chain in (wrapped | handled).items() if chain}


def on_device(device, dtype=torch.float32):
    return torch.arange(1.0, 21.0).reshape(1, 1, 4, 5).to(device, dtype)


# Each needs several patches at once.
CALLS = (
    lambda: torch.zeros(1, dtype=torch.float64, device="cuda"),
    lambda: on_device("cuda", torch.float64),
    lambda: on_device("cpu").type("torch.cuda.DoubleTensor"),
    lambda: on_device("cpu").type("torch.mps.FloatTensor").double(),
    lambda: on_device("cpu").to("cuda", non_blocking=True),
    lambda: torch.nn.BatchNorm1d(2).double().cuda().running_var,
    lambda: on_device("cpu").pin_memory(),
    lambda: torch.rand(2, generator=torch.Generator(), dtype=torch.float64, device="cuda"),
    lambda: on_device("mps") + on_device("cpu", torch.float64),
    lambda: on_device("mps", torch.int64) @ on_device("cpu", torch.int64).mT,
    lambda: on_device("mps").cumsum(0, dtype=torch.float64),
    lambda: F.adaptive_max_pool2d(on_device("mps"), (7, 2)),
    lambda: F.linear(on_device("mps", torch.int64), on_device("mps", torch.int64)[0, 0]),
    lambda: torch.special.ndtri(on_device("mps", torch.float64) / 32),
)


def outcomes():
    """Each call's result or error, and what the report says of it."""
    found = []
    for call in CALLS:
        events.clear()
        torch.manual_seed(0)
        try:
            result = call()
            outcome = result.device.type, result.dtype, str(result.tolist())  # NaN equals NaN
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            outcome = type(error), str(error)
        found.append((outcome, {(e.patch, e.kind, e.what) for e in events.snapshot()}))
    return found


def after_enabling(patches):
    mpsshim.disable()
    for patch in patches:
        importlib.import_module(patch.target)
        mpsshim.enable(patch.name)
    with mpsshim.float64("exact"):
        pass  # its wrappers outlive the patch that chose it, since hosted tensors do
    assert {mpsshim.status()[patch.name].state for patch in patches} == {"applied"}
    outcomes()  # the first narrowing puts on the wrappers that look for ruined values
    return changes(), outcomes()


@pytest.mark.slow
@pytest.mark.parametrize(("one", "other"), cases(itertools.pairwise(BUILT_IN)))
def test_neighbours_in_either_order_and_one_undone(one, other):
    assert after_enabling([one, other]) == after_enabling([other, one])
    for stays, goes in ((one, other), (other, one)):
        alone = after_enabling([stays])
        after_enabling([goes, stays])
        mpsshim.disable(goes.name)
        outcomes()
        assert (changes(), outcomes()) == alone
    mpsshim.disable()
    assert not changes()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_any_order_of_all_gives_the_same_wrappers_and_results(seed):
    order = OF_TORCH[::-1] if seed is None else random.Random(seed).sample(OF_TORCH, len(OF_TORCH))
    expected = after_enabling(OF_TORCH)
    assert after_enabling(order) == expected
    assert all(outcome[0] in ("mps", "cpu") for outcome, _ in expected[1])  # none raised


@pytest.mark.slow
@each_patch
def test_enable_means_what_the_variable_means(patch, monkeypatch):
    for other in BUILT_IN:
        monkeypatch.setenv(settings.variable_of(other.name), "off")
    importlib.import_module(patch.target)

    def after(mode, *names):
        mpsshim.disable()
        monkeypatch.setenv(settings.variable_of(patch.name), mode)
        mpsshim.enable()
        mpsshim.enable(*names)
        return mpsshim.status()[patch.name], changes(), outcomes()

    expected = after("on")
    assert expected[0].state == "applied" and expected[1]
    assert after("off", patch.name) == expected
    assert after("auto", patch.name) == expected
    mpsshim.enable()  # back to `auto`
    assert (mpsshim.status()[patch.name], changes(), outcomes()) == after("auto")


@pytest.mark.slow
def test_enable_reaches_names_that_were_imported_while_the_patch_was_off():
    """With the variable set, such a name would have been the patched function from the start."""
    code = """
        import mpsshim, torch
        from torch.cuda import device_count
        mpsshim.enable("cuda")
        print(device_count())
        mpsshim.disable()
        from torch import zeros
        mpsshim.enable()
        print(device_count(), zeros(1, dtype=torch.float64, device="mps").dtype)
    """
    assert run(code).stdout.split() == ["1", "0", "torch.float32"]


@pytest.mark.parametrize("patch", cases(zip(OF_LIBRARIES)))
def test_a_library_patch_is_tested_on_the_installed_release(patch):
    version = importlib.metadata.version(patch.distribution or patch.package)
    assert version in SpecifierSet(patch.tested)
    assert need.untested(patch) is None


def test_each_library_patch_names_a_bounded_range_of_tested_releases():
    assert not [patch.name for patch in OF_LIBRARIES if "9999" in SpecifierSet(patch.tested)]


@pytest.fixture
def library(monkeypatch):
    """A module for a patch author's edits."""
    module = types.ModuleType("some_library")
    module.word, module.limit = lambda: "x", 0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def adding(suffix):
    return lambda original: original() + suffix


def test_a_patch_may_wrap_one_function_twice(library):
    original, edits = library.word, mpsshim.Edits("mine")
    edits.wrap(library, "word", adding("a"))
    edits.wrap(library, "word", adding("b"))
    assert library.word() == "xab"
    edits.undo()
    assert library.word is original


def test_parts_of_one_name_are_undone_separately(library):
    edits = mpsshim.Edits("mine")
    first, second = edits.nested("part"), edits.nested("part")
    first.wrap(library, "word", adding("a"))
    second.wrap(library, "word", adding("b"))
    first.undo()
    assert library.word() == "xb"
    edits.undo()
    assert library.word() == "x"


def test_an_undo_that_raises_does_not_keep_the_other_edits_in_place(library):
    edits = mpsshim.Edits("mine")
    edits.set(library, "limit", 1)
    edits.on_undo(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        edits.undo()
    assert library.limit == 0


def test_an_optional_part_that_fails_half_way_is_undone(library):
    edits = mpsshim.Edits("mine")
    edits.optional("a part", lambda part: (part.wrap(library, "word", adding("a")), 1 / 0))
    assert library.word() == "x"
    assert edits.lost_parts() == ["a part (ZeroDivisionError: division by zero)"]
