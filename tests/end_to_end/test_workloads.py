"""Users' scripts on the real libraries, unmodified, with the built wheel installed elsewhere."""

import functools
import json

import pytest
from helpers import ROOT, TORCH, command, needs, only, skip_unless_exhaustive

pytestmark = pytest.mark.slow
FLOAT64 = "Cannot convert a MPS Tensor to float64"
SPARSE = "Could not run 'new_compressed_tensor'"
# For each: its library, the error without the shim, the patches that suffice, and how far each
# figure may be from the CPU's. A Mac draws other random numbers than the CPU does.
WORKLOADS = {
    "cell2location": (
        "cell2location",
        FLOAT64,
        "module_to missing_ops kernel_bugs",
        {"last": 700, "abundance_corr": 0.02},
    ),
    "nflows": ("nflows", FLOAT64, "nflows", {"first": 1e-3, "last": 0.1}),
    "neuralprocesses": ("neuralprocesses", FLOAT64, "neuralprocesses", {"first": 1e-2, "last": 2}),
    "deepsensor": (
        "deepsensor",
        "No GPU available",
        "deepsensor neuralprocesses",
        {"last": 0.15, "rmse_kelvin": 0.3},
    ),
    "sbi_npe": (
        "sbi",
        None,
        None,
        {"last": 0.3, "posterior_mean": 0.12, "posterior_std": 0.06, "nonfinite": 0},
    ),
    "sbi_vi": (
        "sbi",
        None,
        None,
        {"last": 0.1, "posterior_mean": 0.12, "posterior_std": 0.06, "nonfinite": 0},
    ),
    "gradscaler_vae": ("numpy", FLOAT64 if TORCH < 8 else None, "grad_scaler", {"last": 0.5}),
    "gpytorch": (
        "gpytorch",
        FLOAT64,
        None,
        {"first": 1e-4, "last": 1e-2, "rmse": 1e-3, "noise": 1e-4},
    ),
    "lightning": ("lightning", FLOAT64, "narrow_float64", {"first": 1e-4, "mse": 5e-3, "r2": 1e-2}),
    "scvi_sparse": ("scvi", SPARSE, None, {"last": 1.5, "separation": 0.03}),
    "geometric": (
        "torch_geometric",
        SPARSE,
        "sparse missing_ops",
        {"last": 1e-4, "accuracy": 0.01},
    ),
    "torchdiffeq": ("torchdiffeq", FLOAT64, "narrow_float64", {"last": 1e-4, "matrix_error": 1e-3}),
}
OTHER_MODE = {"nflows": "exact", "deepsensor": "narrow"}
# These stay within their tolerances with the simulator's own rounding and random numbers.
NOISY = ("cell2location", "gpytorch", "gradscaler_vae", "lightning", "neuralprocesses", "nflows")
LONG = (
    "cell2location",
    "deepsensor",
    "geometric",
    "neuralprocesses",
    "scvi_sparse",
    "sbi_npe",
    "sbi_vi",
    "torchdiffeq",
)
each = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs(row[0]), pytest.mark.xdist_group(name)])
        for name, row in WORKLOADS.items()
        if TORCH >= 5 or name != "gradscaler_vae"
    ],
)


@pytest.fixture(scope="session")
def train(wheel_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")

    @functools.cache
    def run(name, *device, status=0, **variables):
        path = ROOT / f"tests/end_to_end/workloads/train_{name}.py"
        done = command(path, *device, python=wheel_python, cwd=folder, status=status, **variables)
        return done.stderr if status else json.loads(done.stdout.splitlines()[-1])

    return run


def skip_if_long(name, request):
    if name in LONG:
        skip_unless_exhaustive(request)


def assert_like_the_cpu(train, name, **variables):
    actual, expected = train(name, "mps", **variables), train(name, "cpu")
    assert actual["device"] == "mps:0" and actual["last"] < actual["first"]
    for figure, tolerance in WORKLOADS[name][3].items():
        assert actual[figure] == pytest.approx(expected[figure], abs=tolerance), figure


@each
def test_without_the_shim(train, name, request):
    if error := WORKLOADS[name][1]:
        assert error in train(name, "mps", status=1, MPSSHIM=0)
    elif TORCH >= 13:
        skip_if_long(name, request)
        assert_like_the_cpu(train, name, MPSSHIM=0)
    else:
        pytest.skip("this torch lacks ops that it needs")


@each
def test_with_the_defaults(train, name, tmp_path):
    path = tmp_path / "report.json"
    assert_like_the_cpu(train, name, MPSSHIM=1, MPSSHIM_REPORT=path)
    assert name != "cell2location" or "detection_mean_hyp_prior_beta" in path.read_text()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[needs(WORKLOADS[name][0]), pytest.mark.xdist_group(name)])
        for name, mode in OTHER_MODE.items()
    ],
)
def test_in_the_float64_mode_that_the_defaults_do_not_choose(train, name, mode):
    assert_like_the_cpu(train, name, MPSSHIM=1, MPSSHIM_FLOAT64=mode)


@each
def test_with_only_the_patches_it_needs(train, name):
    if not WORKLOADS[name][2] or (TORCH < 13 and name != "gradscaler_vae"):
        pytest.skip("it needs the defaults")
    assert_like_the_cpu(train, name, **only(*WORKLOADS[name][2].split()))


@each
def test_with_device_align_and_cuda_on(train, name, request):
    skip_if_long(name, request)
    assert_like_the_cpu(train, name, MPSSHIM=1, MPSSHIM_DEVICE_ALIGN=1, MPSSHIM_CUDA=1)


@each
@pytest.mark.simulator  # on a Mac an alarm may be true
@pytest.mark.parametrize("patch", ["heal", "verify"])
def test_checking_raises_no_false_alarm(train, name, patch, tmp_path, request):
    if patch == "verify" or name in LONG:  # the two share their comparison
        skip_unless_exhaustive(request)
    path = tmp_path / "report.json"
    variables = {f"MPSSHIM_{patch.upper()}": 1, "MPSSHIM_VERIFY_DIR": tmp_path}
    variables["MPSSHIM_SIMULATE_NOISE"] = int(name in NOISY)
    assert_like_the_cpu(train, name, MPSSHIM=1, MPSSHIM_REPORT=path, **variables)
    assert [e for e in json.loads(path.read_text())["events"] if e["kind"] == "finding"] == []


def test_the_stray_module(train):
    assert "MPSSHIM_DEVICE_ALIGN=1" in train("stray_module", "mps", status=1, MPSSHIM=1)
    expected = train("stray_module", "cpu")
    actual = train("stray_module", "mps", MPSSHIM=1, MPSSHIM_DEVICE_ALIGN=1)
    assert (actual["device"], actual["surrogate_device"]) == ("mps:0", "cpu")
    assert (
        actual["last"] == pytest.approx(expected["last"], rel=0.02)
        and actual["decoder_grad_norm"] > 0
    )


def test_a_script_written_for_cuda(train):
    assert "needs a GPU" in train("cuda_only", status=1, MPSSHIM=1)
    result = train("cuda_only", MPSSHIM=1, MPSSHIM_CUDA=1)
    assert result["device"] == "mps:0" and result["accuracy"] > 0.95 and 0 < result["gan_loss"] < 10
    assert result["autocast_dtype"] == ("torch.float16" if TORCH >= 5 else "torch.float32")
