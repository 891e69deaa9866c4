"""Read a CUDA device as MPS, and tell whose code is asking."""

import sys
from typing import Any, NoReturn

import torch

from mpsshim.pytorch.operands import MPS
from mpsshim.recording import callsites, events

PATCH = "cuda"
# These support MPS themselves; told of a CUDA device, they would call into CUDA.
FRAMEWORKS = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchao", "triton", "functorch"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities"),
    *("transformers", "accelerate", "diffusers", "peft", "sentence_transformers", "kernels"),
    *("deepspeed", "bitsandbytes", "xformers", "flash_attn", "scvi", "sbi", "pykeops"),
}


def is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return type(device) is torch.device and device.type == "cuda"


def translate(device: Any) -> Any:
    """MPS for the first CUDA device or a bare index; anything else as it is."""
    if type(device) is not int and not is_cuda(device):
        return device
    require_first(device)
    events.record(PATCH, "moved", "cuda was read as mps")
    return MPS


def require_first(device: Any) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        refuse(f"cuda:{index} was asked for, but a Mac has one GPU; use cuda:0")


def refuse(why: str) -> NoReturn:
    raise RuntimeError(f"mpsshim runs this CUDA code on MPS (MPSSHIM_CUDA=1): {why}")


def caller() -> str:
    """The top-level package of the code that called into this patch."""
    frame = sys._getframe(2)
    while frame.f_back and callsites.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]
