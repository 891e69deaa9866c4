"""Tell whose code is asking about CUDA."""

import sys

from mpsshim.recording import callsites

# These support MPS themselves; told of a CUDA device, they would call into CUDA.
FRAMEWORKS = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchao", "triton", "functorch"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities"),
    *("transformers", "accelerate", "diffusers", "peft", "sentence_transformers", "kernels"),
    *("deepspeed", "bitsandbytes", "xformers", "flash_attn", "scvi", "sbi", "pykeops"),
}


def caller() -> str:
    """The top-level package of the nearest code outside mpsshim."""
    frame = sys._getframe(2)
    while frame.f_back and callsites.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]
