"""PyTorch Geometric's layers on a sparse adjacency matrix: find the two communities of a graph."""

import json
import sys

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGEConv

device = sys.argv[1]
torch.manual_seed(0)
community = torch.arange(80) % 2
chance = torch.where(community[:, None] == community, 0.15, 0.02)
edges = (torch.rand(80, 80) < chance).nonzero().t()
graph = Data(x=torch.randn(80, 8) + 0.3 * community[:, None], edge_index=edges, y=community)
graph = T.ToSparseTensor(layout=torch.sparse_csr)(graph).to(device)

first, second = layers = torch.nn.ModuleList([GCNConv(8, 16), SAGEConv(16, 2)]).to(device)
optimizer = torch.optim.Adam(layers.parameters(), 0.02)
losses = []
for step in range(30):
    optimizer.zero_grad()
    scores = second(first(graph.x, graph.adj_t).relu(), graph.adj_t)
    loss = F.cross_entropy(scores[:40], graph.y[:40])
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

accuracy = (scores.argmax(1) == graph.y)[40:].float().mean().item()
figures = {"first": losses[0], "last": losses[-1], "accuracy": accuracy}
print(json.dumps({"device": str(scores.device), **figures}))
