"""A worker of `run.py`: prints what a sparse minibatch costs, against densifying it by hand."""

import json
import statistics
import timeit
import warnings

import torch


def ratio(cells, genes):
    torch.manual_seed(0)
    batch = (torch.rand(cells, genes) < 0.1).float().to_sparse_csr()
    ways = (lambda: batch.to("mps").to_dense(), lambda: batch.to_dense().to("mps"))
    rounds = [[timeit.timeit(way, number=3) for way in ways] for _ in range(41)]
    return f"{statistics.median(ours / by_hand for ours, by_hand in rounds):.2f}x"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Until glibc has freed one large block it gives each batch's pages back to the system, and
    # either way's time is then mostly page faults.
    torch.empty(2**24, dtype=torch.uint8)
    sizes = ((128, 2000), (512, 20_000))
    print(json.dumps({f"{c} cells by {g} genes, 10% not zero": ratio(c, g) for c, g in sizes}))
