"""A worker of `run.py`: a step of two ranks under DistributedDataParallel. Prints JSON."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 25


def launch():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, str(rank), f"{folder}/store"],
                env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
            )
            for rank in range(2)
        ]
        return max(abs(rank.wait()) for rank in ranks)


def measure(rank, store):
    import torch
    import torch.distributed as dist
    from torch import nn

    import mpsshim

    def by_hand(buckets, bucket):
        """A communication hook that stages one bucket through the CPU."""
        buckets.add(bucket.index())
        gradients = bucket.buffer().div_(2)
        on_cpu = gradients.cpu()
        dist.all_reduce(on_cpu)
        done = torch.futures.Future()
        done.set_result(gradients.copy_(on_cpu))
        return done

    def make_step(buckets=None):
        layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.Tanh())]
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers).to("mps"), bucket_cap_mb=2
        )
        if buckets is not None:
            model.register_comm_hook(buckets, by_hand)
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        x = torch.randn(32, 512, device="mps")

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):  # the reducer settles on its buckets
            step()
        return step

    def fastest(step):
        times = []
        for _ in range(3):
            started = time.perf_counter()
            step()
            torch.mps.synchronize()
            times.append(time.perf_counter() - started)
        return min(times)

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    buckets = set()
    ours, manual = make_step(), make_step(buckets)
    ratio = statistics.median(fastest(ours) / fastest(manual) for _ in range(ROUNDS))
    rows = {"DDP step of two ranks, against gradients staged by hand": f"{ratio:.2f}x"}
    if sys.platform != "darwin":  # only the simulator counts them
        before = mpsshim.simulator.counts()["transfers"]
        ours()
        crossed = mpsshim.simulator.counts()["transfers"] - before
        rows["Downloads and uploads in a DDP step"] = f"{crossed}, for {len(buckets)} buckets"
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(rows))


if __name__ == "__main__":
    sys.exit(measure(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else launch())
