"""One rank in this process, and a training under `torchrun`. See also test_distributed_ranks.py."""

import gc
import json
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, SIMULATED, command, counting, fails_without_patch, mps, recorded, same
from torch import nn

import mpsshim

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    hook = sys.excepthook  # which each new default group wraps
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.excepthook = hook


def join(backend="gloo", **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)


def gradient_under_ddp(device="mps", **options):
    """https://github.com/ultralytics/ultralytics/pull/15701"""
    layer = nn.Linear(2, 1).to(device)
    model = nn.parallel.DistributedDataParallel(layer, **options)
    model(torch.tensor([[2.0, 3.0]], device=device)).sum().backward()
    return layer.weight.grad


def test_gloo_dies_after_its_group_so_that_its_threads_can_take_the_gil():
    """In the other order, `destroy_process_group` straight after a call hangs now and then."""
    mpsshim.enable("distributed")
    join()
    deaths = []
    weakref.finalize(dist.group.WORLD, deaths.append, "group")
    weakref.finalize(dist.group.WORLD._get_backend(torch.device("cpu")), deaths.append, "gloo")
    dist.all_gather([mps(0.0)], mps(1.0))
    dist.destroy_process_group()
    gc.collect()
    assert deaths == ["group", "gloo"]


def test_ddp_in_one_process():
    join()
    with fails_without_patch(match="c10d::|No backend type"):
        gradient_under_ddp()
    mpsshim.enable("distributed")  # the group is older than the patch
    assert gradient_under_ddp().tolist() == [[2, 3]]
    mpsshim.disable()
    with fails_without_patch(match="c10d::|No backend type"):
        dist.all_reduce(mps(1.0))


@pytest.mark.parametrize(
    ("backend", "device_id"),
    [("nccl", None), ("cpu:gloo,cuda:nccl", None), ("NCCL", "cuda:0"), (None, "cuda:0")],
)
def test_nccl_means_gloo_under_the_cuda_patch(backend, device_id):
    """https://github.com/meta-llama/llama3/issues/37"""
    mpsshim.enable("cuda", "distributed")
    assert dist.is_nccl_available()
    join(backend, device_id=device_id and torch.device(device_id))
    assert dist.get_backend() == "gloo"
    assert (torch.ones(2, device="cuda") * dist.get_world_size()).tolist() == [1, 1]
    assert gradient_under_ddp("cuda", device_ids=[0], output_device=0).tolist() == [[2, 3]]
    assert gradient_under_ddp("cuda", device_ids=[torch.device("cuda")]).is_mps
    dist.barrier(device_ids=[0])
    with pytest.raises(RuntimeError, match="a Mac has one GPU"):
        torch.cuda.set_device(1)


def test_a_rank_may_name_its_gpu_before_it_joins(monkeypatch):
    mpsshim.enable("cuda")
    monkeypatch.setenv("WORLD_SIZE", "2")
    torch.cuda.set_device(1)
    assert torch.ones(1, device="cuda:1").is_mps


def test_a_group_that_names_mps():
    mpsshim.enable("distributed")
    join("mps:gloo")
    group = dist.new_group(backend="gloo")
    assert gradient_under_ddp(device_ids=[0], process_group=group).tolist() == [[2, 3]]
    dist.all_reduce(torch.ones(1))
    dist.barrier()


@pytest.mark.parametrize("async_op", [False, True])
def test_one_process_copies_nothing_to_the_cpu(async_op):
    mpsshim.enable("distributed")
    join()
    x, outputs = mps(1.0, 2.0), [mps(0.0, 0.0) for _ in range(6)]
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to("mps"))

    def calls():
        works = [
            dist.all_reduce(x, async_op=async_op),
            dist.broadcast(x, 0, async_op=async_op),
            dist.all_gather(outputs[:1], x, async_op=async_op),
            dist.all_gather_into_tensor(outputs[1], x, async_op=async_op),
            dist.reduce_scatter_tensor(outputs[2], x, async_op=async_op),
            dist.all_to_all_single(outputs[3], x, async_op=async_op),
            dist.gather(x, outputs[4:5], async_op=async_op),
            dist.scatter(outputs[5], [x], async_op=async_op),
        ]
        for work in filter(None, works):
            work.wait()
        model(x).sum().backward()

    if SIMULATED:
        with counting() as used:
            calls()
        assert used["transfers"] == 0
    else:
        calls()
    assert [t.tolist() for t in (x, *outputs)] == [[1, 2]] * 7
    assert not recorded()
    same(
        dist.all_gather_into_tensor(outputs[1], x * 2, async_op=True).get_future().wait(),
        [x.cpu() * 2],
    )


def test_one_process_still_gets_gloos_errors():
    mpsshim.enable("distributed")
    join()
    with pytest.raises((RuntimeError, ValueError), match="ProcessGroupGloo::allgather"):
        dist.all_gather([mps(0.0)], mps(1.0, 2.0))


def test_a_cpu_program_is_unchanged():
    mpsshim.enable("distributed")
    join()
    x = torch.ones(2)
    work = dist.all_reduce(x, async_op=True)
    assert type(work) is dist.Work and work.get_future().wait()[0] is x
    assert gradient_under_ddp("cpu").tolist() == [[2, 3]] and not recorded()


@pytest.mark.slow
def test_torchrun_with_loader_workers_reaches_the_cpus_weights(tmp_path):
    """The launcher and the ranks meet through files, since a TCP store listens on every interface."""
    done = command(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
        f"--rdzv-endpoint={tmp_path / 'launcher'}",
        *(ROOT / "tests/end_to_end/workloads/train_torchrun.py", "cpu", "mps"),
        INIT_METHOD=(tmp_path / "ranks").as_uri(),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
        MPSSHIM=1,
    )
    results = (line for line in done.stdout.splitlines() if line.startswith("{"))  # gloo may print
    expected, actual = map(json.loads, results)
    assert actual["device"] == "mps:0" and actual["losses"][-1] < actual["losses"][0]
    for figure in ("losses", "weights"):
        assert actual[figure] == pytest.approx(expected[figure], abs=1e-4)
    assert done.stderr.count("mpsshim: summary") == done.stderr.count("[copied]") == 1, done.stderr
