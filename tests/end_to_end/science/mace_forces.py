"""MACE with all-electron atomic energies: ethanol's largest force, and its finite difference."""

import tempfile

import mace.modules  # before e3nn, whose constants load only with the setting that this makes
import numpy as np
import torch
from ase.build import molecule
from e3nn import o3
from mace.calculators import MACECalculator


def small_model():
    interaction = mace.modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    return mace.modules.MACE(
        r_max=3.0,
        num_bessel=4,
        num_polynomial_cutoff=5,
        max_ell=1,
        interaction_cls=interaction,
        interaction_cls_first=interaction,
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps("4x0e+4x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        atomic_energies=np.array([-13.57, -1030.57, -2043.93]),
        avg_num_neighbors=3,
        atomic_numbers=[1, 6, 8],
        correlation=2,
        gate=torch.nn.functional.silu,
    )


def measure(device):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    atoms = molecule("CH3CH2OH")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/small.model"
        torch.save(small_model(), path)
        atoms.calc = MACECalculator(model_paths=path, device=device, default_dtype="float64")
    forces = atoms.get_forces()
    largest = np.unravel_index(abs(forces).argmax(), forces.shape)
    energies = []
    for step in (1e-3, -2e-3):
        atoms.positions[largest] += step
        energies.append(atoms.get_potential_energy())
    return [float(forces[largest]), float(energies[1] - energies[0]) / 2e-3]
