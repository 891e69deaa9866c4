"""Lightning regression on a NumPy float64 Dataset, with torchmetrics."""

import json
import sys

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MetricCollection
from torchmetrics.regression import MeanSquaredError, PearsonCorrCoef, R2Score

device = sys.argv[1]
L.seed_everything(0)


class Measurements(Dataset):
    def __init__(self, n):
        self.x = np.random.randn(n, 5)
        self.y = np.sin(self.x[:, 0]) + 0.5 * self.x[:, 1] + 0.05 * np.random.randn(n)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0))
        self.metrics = MetricCollection(
            {"mse": MeanSquaredError(), "r2": R2Score(), "pearson": PearsonCorrCoef()}
        )
        self.losses = []

    def training_step(self, batch, batch_idx):
        # The CPU needs these casts too. They come after Lightning has moved the float64 batch.
        x, y = batch[0].float(), batch[1].float()
        loss = F.mse_loss(self.net(x), y)
        self.losses.append(loss.item())
        self.trained_on = str(self.net[0].weight.device)  # fit() returns the model to the CPU
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.metrics.update(self.net(x.float()), y.float())
        self.log_dict(self.metrics)
        self.log("target_std", np.std(y.cpu().numpy().astype(float)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


model = Regressor()
trainer = L.Trainer(
    accelerator=device,
    devices=1,
    max_epochs=10,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(
    model,
    DataLoader(Measurements(512), batch_size=64, shuffle=True),
    DataLoader(Measurements(128), batch_size=64),
)

print(
    json.dumps(
        {
            "first": model.losses[0],
            "last": model.losses[-1],
            "device": model.trained_on,
            **{name: trainer.callback_metrics[name].item() for name in ["mse", "r2", "pearson"]},
        }
    )
)
