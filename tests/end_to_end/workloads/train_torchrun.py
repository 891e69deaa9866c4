"""A classifier under DistributedDataParallel: `torchrun --nproc-per-node 2 train_torchrun.py mps`.

It trains on each device that it is given, and rank 0 prints a line of JSON for each.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(device):
    torch.manual_seed(0)
    points = torch.randn(128, 6)
    dataset = TensorDataset(points, (points[:, 0] + points[:, 1] > 0).long())
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 16, sampler=sampler, num_workers=2, persistent_workers=True)
    network = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    losses = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / (len(loader) * dist.get_world_size()))
    weights = [value for t in network.state_dict().values() for value in t.flatten().tolist()]
    return {"device": str(total.device), "losses": losses, "weights": weights}


if __name__ == "__main__":
    dist.init_process_group(
        "gloo",
        os.environ.get("INIT_METHOD"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    for device in sys.argv[1:]:
        result = train(device)
        if dist.get_rank() == 0:
            print(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
