"""The evaluations that dopri8 needs for three Kepler orbits at rtol=1e-9, up to a limit."""

import contextlib
import math

import torch
from torchdiffeq import odeint

LIMIT = 4000


def measure(device):
    evaluations = 0

    def gravity(t, y):
        nonlocal evaluations
        evaluations += 1
        if evaluations == LIMIT:
            raise TimeoutError
        return torch.cat([y[2:], -y[:2] / y[:2].norm() ** 3])

    double = {"device": device, "dtype": torch.float64}
    start, times = torch.tensor([0.4, 0, 0, 2], **double), torch.tensor([0, 6 * math.pi], **double)
    with contextlib.suppress(TimeoutError):
        odeint(gravity, start, times, rtol=1e-9, atol=1e-11, method="dopri8")
    return evaluations
