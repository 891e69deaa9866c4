"""How `dcf9e6e.pt` was made: by commit dcf9e6e with torch 2.13.0, on the simulator. Do not remake it.

MPSSHIM_SIMULATE=1 PYTHONPATH=<that commit>/src python make_checkpoint.py dcf9e6e.pt
"""

import sys

import torch

import mpsshim

with mpsshim.float64("exact"):
    fine = torch.tensor([1 + 2**-40, 1e-300, -3.0], dtype=torch.float64).to("mps")
    contents = {
        "float64": fine,
        "view": fine[1:],
        "complex128": fine * 1j,
        "parameter": torch.nn.Parameter(fine.clone()),
        "sparse": torch.diag(fine.cpu()).to_sparse().to("mps"),
        "float32": torch.tensor([0.5, 2.0], device="mps"),
        "cpu": fine.cpu(),
    }
    torch.save(contents, sys.argv[1])
