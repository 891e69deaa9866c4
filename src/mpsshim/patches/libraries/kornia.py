"""Under `exact`, kornia's SVDs and linear solves of float64 tensors stay float64.

Without it: kornia takes any tensor on MPS to float32 for these and casts the result back (kornia
0.9), so a float64 homography has seven digits, and 16 gradient checks of its geometry tests fail.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.dtypes.entry.install import serve_exact
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.patching.edits import Edits


def apply(edits: Edits) -> None:
    serve_exact(edits)
    edits.wrap(importlib.import_module("kornia.core.utils"), "is_mps_tensor_safe", _has_mps_limits)


def probe() -> None:
    geometry = importlib.import_module("kornia.geometry")
    with modes.float64("exact"):
        points = torch.rand(1, 8, 2, dtype=torch.float64, device="mps")
        homography = geometry.find_homography_dlt(points, points + 0.1, solver="svd")
    assert abs(homography[0, 0, 2].item() / homography[0, 2, 2].item() - 0.1) < 1e-10


def _has_mps_limits(is_mps: Callable[[Tensor], bool], /, x: Tensor) -> bool:
    return is_mps(x) and not is_hosted(x)
