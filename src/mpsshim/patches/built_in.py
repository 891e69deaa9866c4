"""The record of each built-in patch."""

from typing import Any

from mpsshim.base import mps_errors
from mpsshim.patching.patch import Patch


def _patch(name: str, summary: str, **fields: Any) -> Patch:
    return Patch(name, summary, code=f"{__package__}.{name}", **fields)


def _library(name: str, summary: str, target: str, tested: str, **fields: Any) -> Patch:
    code = f"{__package__}.libraries.{name}"
    return Patch(name, summary, code, target=target, tested=tested, **fields)


def _needs_float64(name: str, title: str, landmark: str, tested: str, **fields: Any) -> Patch:
    summary = f"a program that imports {title} keeps float64 exact"
    target = landmark.partition(".")[0]
    return _library(name, summary, target, tested, landmark=landmark, **fields)


# Later patches wrap earlier ones, and the hints take the first that matches an error.
BUILT_IN = (
    _patch(
        "narrow_float64",
        "any float64 or complex128 asked of MPS becomes float32 or complex64",
        errors=mps_errors.FLOAT64,
    ),
    _patch(
        "module_to",
        "a module with float64 or complex128 state moves to MPS",
        errors=r"from the 'SparseMPS' backend",
    ),
    _patch(
        "missing_ops",
        "an op that MPS lacks is built from other ops, or sent to the CPU",
        errors=mps_errors.MISSING_OP,
    ),
    _patch(
        "kernel_limits",
        "a call that an MPS kernel refuses is made in another way",
        errors=f"{mps_errors.REFUSED_INPUT}|{mps_errors.UNSUPPORTED_DTYPE}",
    ),
    _patch(
        "kernel_bugs",
        "MPS kernels that are known to give wrong values or to abort are avoided",
        errors=mps_errors.KERNEL_BUG,
    ),
    _patch(
        "torch_api",
        "parts of torch that assume the CPU or CUDA, such as generators, accept MPS",
        errors=mps_errors.TORCH_API,
    ),
    _patch("torch_float64", "VonMises and WeightedRandomSampler get the float64 that they rely on"),
    _patch(
        "sparse",
        "sparse and nested tensors can be moved to MPS; the CPU keeps those that it cannot hold",
        errors=r"from the '(Sparse|SparseCsr|NestedTensor)MPS' backend|'new_compressed_tensor' from the 'mps"
        r"|storage_device\.is_cpu",
    ),
    _patch(
        "processes",
        "MPS tensors pass to and from worker processes, as copies",
        errors=r"_share_(filename|fd)_: only available on CPU",
    ),
    _patch(
        "distributed",
        "torch.distributed works on MPS tensors, through gloo and the CPU",
        errors=r"No backend type associated with device type mps|The operator 'c10d::",
    ),
    _patch(
        "memory",
        "GPU memory that many shapes have piled up is given back, and a full GPU is warned of",
    ),
    _patch(
        "compile",
        "a graph that torch.compile or TorchScript's fuser cannot compile for MPS runs uncompiled",
        errors=mps_errors.NOT_COMPILED,
    ),
    _patch("gpu_use", "watches where the run works and how it ends, so that the summary can say"),
    _patch("grad_scaler", "GradScaler works on MPS", versions="<2.8"),
    _library(
        "nflows",
        "the float64 buffer of the normal distributions becomes float32 on MPS",
        target="nflows.distributions.normal",
        tested="==0.14.*",
    ),
    _library(
        "neuralprocesses",
        "loglik, elbo and predict keep float64 exact; under narrow they use float32",
        target="neuralprocesses",
        landmark="neuralprocesses.coders",
        tested="==0.2.*",
    ),
    _library(
        "deepsensor",
        "set_gpu_default_device() chooses MPS where there is no CUDA",
        target="deepsensor.train.train",
        tested="==0.4.*",
        errors=r"No GPU available: torch\.cuda",
    ),
    _library(
        "kornia",
        "under exact, its SVDs and solves of float64 stay float64",
        target="kornia",
        landmark="kornia.geometry",
        tested="==0.9.*",
    ),
    _library(
        "transformers",
        "from_pretrained loads weights onto MPS in one thread",
        target="transformers.core_model_loading",
        tested="==5.27.*",
    ),
    _needs_float64("botorch", "BoTorch", "botorch.acquisition", tested="==0.18.*"),
    _needs_float64("gpytorch", "GPyTorch", "gpytorch.kernels", tested="==1.15.*"),
    _needs_float64("mace", "MACE", "mace.calculators", tested="==0.3.*", distribution="mace-torch"),
    _needs_float64("pot", "POT", "ot.bregman", tested="==0.9.*", distribution="POT"),
    _needs_float64("torchdiffeq", "torchdiffeq", "torchdiffeq._impl", tested="==0.2.*"),
    _patch(
        "device_align",
        "operands on different devices are brought together",
        default="off",
        serves_cuda=True,
        errors="|".join(
            (
                mps_errors.MIXED_DEVICES,
                mps_errors.NUMPY,
                mps_errors.FLOAT64,
                mps_errors.OPERAND_TYPES,
            )
        ),
    ),
    _patch("cuda", "code written for CUDA runs on MPS", default="off", errors=mps_errors.NO_CUDA),
    _patch(
        "heal",
        "checks each new kind of call against the CPU, and repairs one that is wrong or refused",
        default="off",
        errors=mps_errors.REFUSED_INPUT,
    ),
    _patch(
        "verify",
        "finds the first op that disagrees with the CPU or makes a NaN",
        default="off",
    ),
)
