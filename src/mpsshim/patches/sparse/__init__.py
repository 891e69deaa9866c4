"""Sparse and nested tensors that MPS cannot hold are kept on the CPU, and say that they are on MPS.

Without it: "Could not run 'new_compressed_tensor' from the 'mps:0' device" for CSR, CSC, BSR and
BSC in every torch release, and the same of the 'SparseMPS' backend for COO before 2.9.
Reported in https://github.com/pytorch/pytorch/issues/196192.
"""

import torch

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry.install import wrap_entry_points
from mpsshim.dtypes.hosted import layouts
from mpsshim.patches.sparse import attention, coo, embeddings, entries
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, quirks


def apply(edits: Edits) -> None:
    internals.require("exact float64")
    policy.prepare(edits)
    wrap_entry_points(edits)  # for `Tensor.to` and checkpoints
    edits.set(layouts, "hosted_by", edits.name)
    entries.install(edits)
    edits.when(facts.HOSTED, attention.install)
    if quirks.mps_has_coo():
        coo.cover_missing_ops(edits)
    else:
        embeddings.install(edits)


def probe() -> None:
    counts = torch.tensor([[0.0, 3.0], [1.0, 0.0]])
    moved = counts.to_sparse_csr().to("mps")
    assert moved.is_mps and (moved @ counts.to("mps")).tolist() == [[3, 0], [0, 3]]
