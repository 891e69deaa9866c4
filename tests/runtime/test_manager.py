"""States, undo, and the isolation of failures."""

import functools
import json

import pytest
import torch
import wrapt
from helpers import f64, needs, run, script

import mpsshim
from mpsshim.patches import BUILT_IN

EVERY = [patch.name for patch in BUILT_IN]


def surface():
    owners = (
        torch,
        torch.Tensor,
        torch.nn.Module,
        torch.nn.functional,
        torch._C._nn,
        torch.cuda,
        torch._VF,
    )
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key
    callables = [{k: id(v) for k, v in vars(o).items() if callable(v)} for o in owners]
    return callables, sorted(kernels("MPS")), sorted(kernels("BackendSelect"))


def narrows():
    try:
        return f64(1).to("mps").item() == 1
    except TypeError:
        return False


@pytest.mark.slow
def test_undo_restores_the_originals_and_twice_is_once():
    mpsshim.enable(*EVERY)  # loading a patch's code may import more of torch
    mpsshim.disable()
    before = surface()
    mpsshim.enable(*EVERY)
    once = surface()
    mpsshim.enable(*EVERY)
    assert before != once == surface()
    for name in EVERY:  # not the reverse of the order in which they were applied
        mpsshim.disable(name)
    assert surface() == before


def test_states_and_reasons():
    mpsshim.enable()
    status = mpsshim.status()
    assert list(status) == EVERY and all(record.reason for record in status.values())
    assert (status["module_to"].state, status["cuda"].state) == ("applied", "disabled")
    assert json.dumps(status["module_to"].state) == '"applied"'
    code = "import mpsshim; print(*{str(s.state) for s in mpsshim.status().values()})"
    assert set(run(code).stdout.split()) == {"pending", "disabled"}


def test_disabled_nests_and_survives_an_error():
    mpsshim.enable()
    zeros = torch.zeros
    with pytest.raises(KeyError), mpsshim.disabled():
        with mpsshim.disabled():
            pass
        assert not narrows() and mpsshim.status()["module_to"].state == "disabled"
        raise KeyError
    assert narrows() and zeros(1, dtype=torch.float64, device="mps").is_mps


def test_a_wrong_name_changes_nothing():
    with pytest.raises(ValueError, match="did you mean 'nflows'"):
        mpsshim.enable("narrow_float64", "nflow")
    with pytest.raises(TypeError, match="strings"):
        mpsshim.enable(["nflows"])
    assert not narrows()


def closure(original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    return wrapper


def proxy(original):
    return wrapt.FunctionWrapper(
        original, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("foreign", [closure, proxy])
def test_toggles_pile_up_nothing_under_another_librarys_wrapper(foreign):
    def moves():
        try:
            return torch.nn.Linear(1, 1).double().to("mps").weight.is_mps
        except TypeError:
            return False

    original = vars(torch.nn.Module)["to"]
    mpsshim.enable("module_to")
    theirs = torch.nn.Module.to = foreign(vars(torch.nn.Module)["to"])
    try:
        for _ in range(50):
            mpsshim.disable("module_to")
            mpsshim.enable("module_to")
        assert moves() and len(list(wrapt.wrapper_chain(vars(torch.nn.Module)["to"]))) == 3
        mpsshim.disable("module_to")
        assert not moves() and vars(torch.nn.Module)["to"] is theirs
    finally:
        mpsshim.disable()
        torch.nn.Module.to = original


@pytest.mark.slow
def test_many_toggles_of_everything():
    for _ in range(10):
        mpsshim.enable()
        assert narrows()
        mpsshim.disable()
    assert not narrows()


@pytest.mark.slow
@needs("nflows")
def test_reloading_a_library_or_the_shim():
    code = """
        import importlib, mpsshim, nflows.distributions.normal as normal
        importlib.reload(mpsshim), importlib.reload(normal)
        print(normal.StandardNormal([1]).to("mps")._log_z.dtype, mpsshim.status()["nflows"].state)
    """
    done = run(code, MPSSHIM_MODULE_TO=0, MPSSHIM_NARROW_FLOAT64=0)
    assert done.stdout.split() == ["torch.float32", "applied"] and done.stderr.count("summary") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "state", "reason"),
    [
        (
            {
                "distributions/__init__.py": "",
                "distributions/normal.py": "class StandardNormal: pass",
            },
            "failed",
            "_apply",
        ),
        ({}, "not_needed", "has no nflows.distributions.normal"),
    ],
)
def test_a_library_that_has_changed_shape(files, state, reason, tmp_path):
    """No release of nflows has these shapes: they stand for a future one."""
    for name, text in {"__init__.py": "", **files}.items():
        script(tmp_path / "nflows" / name, text)
    code = f"""
        import mpsshim, torch, {"nflows.distributions.normal" if files else "nflows"}
        print(*mpsshim.status()["nflows"][1:], mpsshim.status()["module_to"].state)
    """
    words = run(code, "-W", "error::UserWarning", PYTHONPATH=tmp_path).stdout
    assert words.startswith(state) and reason in words and words.endswith("applied\n")


@pytest.mark.slow
def test_a_torch_newer_than_any_known():
    code = """
        import torch
        torch.__version__ = "3.1.0.dev20300101+local"
        import mpsshim
        print(mpsshim.status()["grad_scaler"].state, mpsshim.status()["kernel_limits"].state)
    """
    assert run(code).stdout.split() == ["not_needed", "applied"]


@pytest.fixture
def third_party(tmp_path):
    entries = "\n".join(f"{name} = extra:{name}" for name in ("works", "raises", "absent", "log"))
    script(
        tmp_path / "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
    )
    script(tmp_path / "extra-1.dist-info/entry_points.txt", f"[mpsshim.patches]\n{entries}")
    script(
        tmp_path / "extra.py",
        """
        from mpsshim import Patch
        works = Patch("works", "marks colorsys", code="extra_works", target="colorsys")
        raises = Patch("raises", "fails half way", code="extra_raises")
        log = Patch("log", "takes a setting's name", code="extra_works")
        """,
    )
    script(
        tmp_path / "extra_works.py",
        "import colorsys\ndef apply(edits): edits.set(colorsys, 'mark', 1)",
    )
    script(
        tmp_path / "extra_raises.py",
        "import torch\ndef apply(edits): edits.set(torch, 'mark', 1); 1 / 0",
    )
    return tmp_path


@pytest.mark.slow
def test_patches_from_other_packages(third_party):
    code = """
        import colorsys, json, torch, mpsshim
        print(json.dumps([mpsshim.status(), colorsys.mark, hasattr(torch, "mark")]))
    """
    done = run(code, MPSSHIM=1, PYTHONPATH=third_party)
    status, *marks = json.loads(done.stdout)
    assert marks == [1, False] and status["works"][1] == status["module_to"][1] == "applied"
    for name, cause in (
        ("raises", "ZeroDivisionError"),
        ("absent", "no attribute"),
        ("log", "taken"),
    ):
        assert status[name][1] == "failed" and cause in status[name][2] and cause in done.stderr
    strict = run(code, status=1, MPSSHIM=1, MPSSHIM_STRICT="patches", PYTHONPATH=third_party)
    assert "StrictError" in strict.stderr
