"""The DeepSensor quick start (ConvNP interpolating a gridded field), on synthetic data."""

import json
import sys

import deepsensor.torch  # noqa: F401 - selects the backend
import numpy as np
import pandas as pd
import torch
import xarray as xr
from deepsensor.data import DataProcessor, TaskLoader
from deepsensor.model import ConvNP
from deepsensor.train import Trainer, set_gpu_default_device

device = sys.argv[1]
if device != "cpu":
    set_gpu_default_device()
torch.manual_seed(0)
np.random.seed(0)

time = pd.date_range("2020-01-01", periods=12)
lat, lon = np.linspace(40, 60, 16), np.linspace(-10, 10, 16)
phase = np.random.uniform(0, 2 * np.pi, size=(len(time), 1, 1))
field = (
    280
    + 5 * np.sin(lat[:, None] / 5 + phase) * np.cos(lon / 8)
    + 0.1 * np.random.randn(len(time), 16, 16)
)
ds_raw = xr.Dataset(
    {"air": (("time", "lat", "lon"), field)}, coords={"time": time, "lat": lat, "lon": lon}
)

data_processor = DataProcessor(x1_name="lat", x2_name="lon")
ds = data_processor(ds_raw)
task_loader = TaskLoader(context=ds, target=ds)
model = ConvNP(
    data_processor, task_loader, internal_density=24, unet_channels=(16, 16), verbose=False
)

trainer = Trainer(model, lr=3e-3)
losses = []
for epoch in range(6):
    tasks = [
        task_loader(
            date, context_sampling=40, target_sampling=60, seed_override=100 * epoch + 5 * i
        )
        for i, date in enumerate(time[:-1])
    ]
    losses.append(float(np.mean(trainer(tasks))))

prediction = model.predict(
    task_loader(time[-1], context_sampling=40, seed_override=999), X_t=ds_raw
)
error = prediction["air"]["mean"].values[0] - field[-1]

print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(next(model.model.parameters()).device),
            "rmse_kelvin": float(np.sqrt(np.mean(error**2))),
        }
    )
)
