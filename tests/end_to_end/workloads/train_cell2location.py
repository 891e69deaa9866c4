"""Map reference cell types onto spatial spots with cell2location."""

import json
import sys

import anndata as ad
import numpy as np
import pandas as pd
import scvi
from cell2location.models import Cell2location

device = sys.argv[1]
scvi.settings.seed = 0
rng = np.random.default_rng(0)

n_spots, n_genes, n_types = 60, 80, 4
genes = [f"gene{i}" for i in range(n_genes)]
signatures = pd.DataFrame(
    rng.gamma(0.5, 2.0, size=(n_genes, n_types)),
    index=genes,
    columns=[f"type{k}" for k in range(n_types)],
)
abundance = rng.gamma(1.0, 2.0, size=(n_spots, n_types))
adata = ad.AnnData(
    rng.poisson(abundance @ signatures.values.T).astype(float),
    obs=pd.DataFrame(index=[f"spot{i}" for i in range(n_spots)]),
    var=pd.DataFrame(index=genes),
)

Cell2location.setup_anndata(adata)
mod = Cell2location(adata, cell_state_df=signatures, N_cells_per_location=8, detection_alpha=20)
mod.train(
    max_epochs=60,
    batch_size=None,
    train_size=1,
    lr=0.1,
    accelerator=device,
    enable_progress_bar=False,
)
trained_on = str(next(mod.module.parameters()).device)

adata = mod.export_posterior(
    adata, sample_kwargs={"num_samples": 30, "batch_size": mod.adata.n_obs, "accelerator": device}
)
estimate = adata.obsm["means_cell_abundance_w_sf"].values
elbo = mod.history["elbo_train"].values.ravel()

print(
    json.dumps(
        {
            "first": float(elbo[0]),
            "last": float(elbo[-1]),
            "device": trained_on,
            "abundance_corr": float(np.corrcoef(estimate.ravel(), abundance.ravel())[0, 1]),
        }
    )
)
