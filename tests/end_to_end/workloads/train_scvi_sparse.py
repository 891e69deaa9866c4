"""scVI on sparse minibatches, which scvi-tools moves to the device before it densifies them."""

import json
import sys

import anndata
import numpy as np
import scipy.sparse
import scvi

device = sys.argv[1]
scvi.settings.seed = 0
random = np.random.default_rng(0)
cell_type = random.integers(2, size=256)
rates = random.gamma(0.3, 2, size=(2, 60))
adata = anndata.AnnData(scipy.sparse.csr_matrix(random.poisson(rates[cell_type]).astype("float32")))

scvi.model.SCVI.setup_anndata(adata)
model = scvi.model.SCVI(adata, n_hidden=16, n_latent=2)
model.train(
    max_epochs=15,
    accelerator=device,
    batch_size=64,
    train_size=1.0,
    load_sparse_tensor=True,
    enable_progress_bar=False,
    plan_kwargs={"lr": 0.02},
)

latent, loss = model.get_latent_representation(), model.history["elbo_train"].to_numpy(float)
centres = np.stack([latent[cell_type == kind].mean(0) for kind in (0, 1)])
nearest = np.linalg.norm(latent[:, None] - centres, axis=2).argmin(1)
figures = {"first": loss[0, 0], "last": loss[-1, 0], "separation": (nearest == cell_type).mean()}
print(json.dumps({"device": str(model.device), **figures}))
