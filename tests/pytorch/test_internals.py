"""When a release of torch drops a private name, only the part of the shim that needs it is lost."""

import json

import pytest
from helpers import only, run

from mpsshim.pytorch import internals, process_groups, subclasses, workers  # noqa: F401 - for their names

pytestmark = [
    pytest.mark.slow,
    pytest.mark.installation,  # one release is enough
    pytest.mark.simulator,  # a Mac's GPU does not survive a fork
    pytest.mark.xdist_group("internals"),
]

# torch's own Python code does not need these, so they can be deleted for good.
DELETED = (
    "_utils._rebuild_tensor_v3",
    "_C._functorch.is_functorch_wrapped_tensor",
)
# What a user does, and the parts without which it may fail as it does without the shim.
NEEDS = {
    "plain": (),
    "to": ("conversions",),
    "factory": ("conversions",),
    "module": ("conversions",),
    "load": ("conversions", "checkpoints"),
    "scalar_gradient": ("conversions", "backward passes", "Python kernels"),
    "script": ("conversions", "TorchScript", "dispatch modes", "Python kernels"),
    "default_dtype": ("conversions", "Python kernels"),
    "missing_op": ("Python kernels",),
    "decomposed_op": ("Python kernels",),
    "uneven_pool": ("Python kernels",),
    "border_sample": ("Python kernels",),
    "integer_linear": (),
    "float8": ("conversions",),
    "forward_mode": ("Python kernels",),
    "second_derivative": ("Python kernels", "backward passes"),
    "cpu_generator": (),
    "grad_scaler": ("Python kernels",),
    "float64_on_cpu": (),
    "mixed_devices": (),
    "exact": ("conversions", "exact float64"),
    "cuda": ("conversions",),
    "cuda_seed": ("conversions", "generators"),
}

# One process imports torch, and forks for each name before the shim has looked any up.
PROGRAM = """
    import functools, importlib, io, json, os, pkgutil, sys, traceback, types, typing
    import torch, torch.nn.functional as F
    from torch.autograd import forward_ad
    import mpsshim  # every patch is off, so none of their code is loaded

    def f64(): return torch.tensor([0.5, 2.0], dtype=torch.float64)
    def image(): return torch.arange(25.0).reshape(1, 1, 5, 5).to("mps")
    def plain(): assert torch.nn.Linear(2, 1).to("mps")(torch.ones(2).to("mps")).backward() is None
    def to(): assert f64().to("mps").tolist() == [0.5, 2.0]
    def factory(): assert torch.ones(2, dtype=torch.float64, device="mps").sum() == 2
    def module(): assert torch.nn.Linear(2, 1).double().to("mps").weight.is_mps
    def load(): assert torch.load(io.BytesIO(saved.getvalue()), "mps", weights_only=False).is_mps
    def scalar_gradient():
        x = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
        (image() * x).sum().backward()
        assert x.grad == 300
    def script(): assert scripted(image()).sum() == 300
    def default_dtype():
        torch.set_default_dtype(torch.float64)
        try:
            assert (torch.arange(2, device="mps") / 2).tolist() == [0, 0.5]
        finally:
            torch.set_default_dtype(torch.float32)
    def missing_op(): assert torch.special.ndtri(image() * 0 + 0.5).sum() == 0
    def decomposed_op(): assert torch.heaviside(image(), image()).sum() == 24
    def uneven_pool(): assert F.adaptive_avg_pool2d(image(), 2).sum() == 48
    def border_sample():
        grid = torch.full((1, 1, 1, 2), 3.0, device="mps")
        assert F.grid_sample(image(), grid, padding_mode="border", align_corners=True) == 24
    def integer_linear(): assert F.linear(image().long(), image().long()[0, 0]).max() == 2430
    def float8(): assert f64().to(torch.float8_e4m3fn).to("mps").float().tolist() == [0.5, 2.0]
    def forward_mode():
        with forward_ad.dual_level():
            y = F.linear(forward_ad.make_dual(image(), image()), image()[0, 0])
            assert forward_ad.unpack_dual(y).tangent.max() == 2430
    def second_derivative():
        x = image().requires_grad_()
        (first,) = torch.autograd.grad(F.max_pool2d(x, 2).square().sum(), x, create_graph=True)
        assert torch.autograd.grad(first.sum(), x)[0].sum() == 8
    def cpu_generator(): assert torch.rand(2, generator=torch.Generator(), device="mps").is_mps
    def grad_scaler(): importlib.import_module("mpsshim.patches.grad_scaler").probe()
    def float64_on_cpu(): assert mpsshim.float64_on_cpu(lambda x: (x + 1e9) - 1e9)(image()).sum() == 300
    def mixed_devices(): assert (image() + torch.ones(5)).sum() == 325
    def exact():
        with mpsshim.float64("exact"):
            assert (f64().to("mps") + 1e-12).sum().item() > 2.5
    def cuda(): assert torch.ones(1).cuda().is_mps
    def cuda_seed():
        torch.cuda.manual_seed(7)
        assert torch.cuda.initial_seed() == 7

    def attempt(name):
        try:
            globals()[name]()
        except Exception:
            return traceback.format_exc()

    class Absent:
        def __get__(self, instance, owner):
            raise AttributeError

    def hide(path):
        *owners, name = path.split(".")
        owner = pkgutil.resolve_name(".".join(["torch", *owners]))
        if owner is getattr(torch, "_VF", None):  # it forwards to `vf`, which cannot be changed
            real = owner.vf
            owner.vf = types.SimpleNamespace(**{n: getattr(real, n) for n in dir(real) if n != name and n[:2] != "__"})
            return functools.partial(setattr, owner, "vf", real)
        if name in vars(owner):
            restore = functools.partial(setattr, owner, name, vars(owner)[name])
            delattr(owner, name)
        else:
            restore = functools.partial(delattr, owner, name)
        if hasattr(owner, name):  # a base class has it too
            setattr(owner, name, Absent())
        return restore

    def without(path, for_good):
        restore = hide(path) if path else lambda: None
        from mpsshim.pytorch import internals, subclasses
        if path in ("_ops._OpNamespace.__getattr__", "ops.aten.add.Tensor._schema"):
            restore()  # without these, torch cannot even name an op
        mpsshim.enable(*(p.name for p in mpsshim.patches.BUILT_IN if p.package == "torch"))
        reasons = {name: status.reason for name, status in mpsshim.status().items()}
        if not for_good:
            restore()
        errors = {"verified": attempt("plain")}
        mpsshim.disable("verify")
        errors |= {name: attempt(name) for name in json.loads(os.environ["USES"])}
        lost = [part for part in typing.get_args(internals.Part) if not internals.has(part)]
        return {"reasons": reasons, "errors": errors, "lost": lost}

    torch.save(f64(), saved := io.BytesIO())
    if hasattr(torch.jit, "script"):
        scripted = torch.jit.CompilationUnit("def f(x):\\n  return x.to(7)\\n").f
    else:
        scripted = lambda x: x.double()
    attempt("forward_mode")  # torch's lazy imports are paid for once
    torch.optim.SGD([f64()]).step()
    import packaging.specifiers
    for name in torch._C._dispatch_get_all_op_names():
        getattr(torch.ops.aten, name.partition("::")[2].partition(".")[0], None)
    sys.dont_write_bytecode, sys.pycache_prefix = False, os.environ["BYTECODE"]
    for case in json.loads(os.environ["CASES"]):
        if os.fork() == 0:
            print(json.dumps([case, without(*case)]), flush=True)
            os._exit(0)
        os.wait()
"""
CASES = [(path, False) for path, part in internals.LOOKED_UP.items() if internals.has(part)] + [
    (path, True) for path in DELETED
]


FIRST_OF_EACH_PART = {part: path for path, part in reversed(internals.LOOKED_UP.items())}.values()


def is_wanted(path, config):
    return path in (*FIRST_OF_EACH_PART, *DELETED) or config.getoption("--exhaustive")


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """The outcome of each case. Only those of the selected tests are run, so that `-k` is quick."""
    selected = [item.name for item in request.session.items if item.path == request.path]
    wanted = (case for case in CASES if is_wanted(case[0], request.config))
    cases = [("", False), *(case for case in wanted if any(case[0] in name for name in selected))]
    done = run(
        PROGRAM,
        CASES=json.dumps(cases),
        BYTECODE=tmp_path_factory.mktemp("bytecode"),
        USES=json.dumps(list(NEEDS)),
        **only() | {"MPSSHIM_LOG": "quiet"},
    )
    found = {tuple(case): result for case, result in map(json.loads, done.stdout.splitlines())}
    assert len(found) == len(cases), done.stderr[done.stderr.find("Traceback") :]
    return found


def test_this_torch_has_every_name_and_the_program_runs(results):
    result = results["", False]
    assert not any(result["errors"].values()), result["errors"]
    assert not result["lost"]
    assert result["lost"] or not any("without" in reason for reason in result["reasons"].values())


@pytest.mark.parametrize(("path", "for_good"), CASES)
def test_only_the_part_that_needs_a_name_is_lost(results, path, for_good, request):
    if not is_wanted(path, request.config):
        pytest.skip("another name of this part is tried; pass --exhaustive")
    result = results[path, for_good]
    assert internals.LOOKED_UP[path] in result["lost"]
    assert any(f"no torch.{path}" in reason for reason in result["reasons"].values())
    errors = {use: error for use, error in result["errors"].items() if error}
    for use, error in errors.items():
        assert "AttributeError" not in error and "MissingInternal" not in error, error
        assert set(NEEDS.get(use, ())) & set(result["lost"]), error


@pytest.mark.parametrize(
    ("path", "may_fail"), list(zip(DELETED, (["load"], []), strict=True)), ids=DELETED
)
def test_a_name_that_serves_one_small_part_costs_no_more(results, path, may_fail):
    errors = results[path, True]["errors"]
    assert {use for use, error in errors.items() if error} <= set(may_fail)
