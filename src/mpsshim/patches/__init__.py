"""The built-in patches. Each one's code is loaded only when it is to be applied."""

from .. import messages
from ..registry import Patch


def _patch(name: str, summary: str, **fields: str) -> Patch:
    return Patch(name, summary, code=f"{__name__}.{name}", **fields)


# Later patches wrap earlier ones, and the hints take the first that matches an error.
BUILT_IN = (
    _patch(
        "narrow_float64",
        "any float64 or complex128 asked of MPS becomes float32 or complex64",
        errors=messages.FLOAT64,
    ),
    _patch(
        "module_to",
        "a module with float64 or complex128 state moves to MPS",
        errors=r"from the 'SparseMPS' backend",
    ),
    _patch("missing_ops", "ops with no MPS kernel run", errors=messages.MISSING_OP),
    _patch(
        "kernel_limits",
        "ops whose MPS kernel refuses some inputs run",
        errors=f"{messages.REFUSED_INPUT}|{messages.UNSUPPORTED_DTYPE}",
    ),
    _patch("kernel_bugs", "ops known to give wrong values without an error give the right ones"),
    _patch(
        "torch_api",
        "corners of torch's Python API that assume CPU or CUDA work on MPS",
        errors=messages.TORCH_API,
    ),
    _patch("grad_scaler", "GradScaler works on MPS", versions="<2.8"),
    _patch(
        "nflows",
        "the float64 buffer of the normal distributions becomes float32 on MPS",
        target="nflows.distributions.normal",
    ),
    _patch(
        "neuralprocesses",
        "loglik, elbo and predict default to float32 on MPS",
        target="neuralprocesses",
    ),
    _patch(
        "deepsensor",
        "set_gpu_default_device() chooses MPS where there is no CUDA",
        target="deepsensor.train.train",
        errors=r"No GPU available: torch\.cuda",
    ),
    _patch(
        "device_align",
        "operands on different devices are brought together",
        default="off",
        errors="|".join(
            (messages.MIXED_DEVICES, messages.NUMPY, messages.FLOAT64, messages.OPERAND_TYPES)
        ),
    ),
    _patch("cuda", "code written for CUDA runs on MPS", default="off", errors=messages.NO_CUDA),
    _patch(
        "verify",
        "finds the first op that disagrees with the CPU or makes a NaN",
        default="off",
    ),
)
