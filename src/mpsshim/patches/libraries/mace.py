"""A program that imports MACE keeps float64 exact.

Narrowed, a force of 0.519 eV/Å comes out of finite differences as 0.244 (MACE 0.3): the atomic
energies add up to thousands of eV, where float32 moves in steps of 0.0005.
"""

import importlib

import torch

from mpsshim.dtypes.whole_process import keep_float64

apply = keep_float64


def probe() -> None:
    """Keep a change of 1 µeV beside the energy of an oxygen atom."""
    oxygen = importlib.import_module("mace.modules").AtomicEnergiesBlock([-2043.93])
    atoms = torch.ones(1, 1, dtype=torch.float64, device="mps")
    energy = oxygen.to("mps")(atoms)
    assert abs((energy + 1e-6 - energy).item() - 1e-6) < 1e-9
