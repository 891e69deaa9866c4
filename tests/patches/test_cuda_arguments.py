"""Arguments that torch takes only on CUDA, and public reports of code that knows only CUDA."""

import pytest
import torch
import torch.distributed as dist
from helpers import TORCH, command, fails_without_patch, same, script
from torch import nn

import mpsshim


@pytest.fixture
def cuda():
    mpsshim.enable()
    mpsshim.enable("cuda")


def dominant(*shape):
    """A matrix that needs no pivoting to be stable, but whose first column would get it."""
    matrix = torch.rand(shape) + 4 * torch.eye(*shape[-2:])
    matrix[..., 1, 0] = 6
    return matrix


@pytest.mark.parametrize("driver", ["gesvd", "gesvdj", "gesvda"])
def test_an_svd_with_a_driver(driver):
    """As in https://github.com/jwohlwend/boltz/pull/231."""
    a = dominant(3, 3)
    with fails_without_patch(RuntimeError):
        torch.linalg.svdvals(a.to("mps"), driver=driver)
    mpsshim.enable("cuda", "missing_ops")
    left, values, right = torch.linalg.svd(a.cuda(), driver=driver if a.cuda().is_cuda else None)
    same(
        [left * values @ right, torch.linalg.svdvals(a.cuda(), driver=driver)],
        [a, torch.linalg.svdvals(a)],
    )
    for matrix, name in ((a, driver), (a.cuda(), "gesdv")):
        with pytest.raises(RuntimeError, match="driver"):
            torch.linalg.svd(matrix, driver=name)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("shape", [(4, 4), (2, 5, 3), (3, 5)])
def test_lu_without_pivoting(shape):
    a = dominant(*shape)
    x = a.cuda().requires_grad_()
    permutation, lower, upper = torch.linalg.lu(x, pivot=False)
    packed, pivots = torch.linalg.lu_factor(x, pivot=False)
    unpacked = torch.lu_unpack(packed.detach().cpu(), pivots.cpu())
    same([lower @ upper, lower, upper], [a, *unpacked[1:]])
    same(unpacked[0], torch.eye(shape[-2]).expand_as(unpacked[0]))
    same(torch.autograd.grad((lower @ upper).square().sum(), x)[0], 2 * a, atol=1e-3)
    assert permutation.numel() == 0


@pytest.mark.usefixtures("cuda")
def test_a_zero_pivot_is_reported():
    swap = torch.tensor([[0.0, 1], [1, 0]]).cuda()
    assert torch.linalg.lu_factor_ex(swap, pivot=False).info.item() == 1
    with pytest.raises(RuntimeError, match="pivot is zero"):
        torch.linalg.lu_factor(swap, pivot=False)


@pytest.mark.usefixtures("cuda")
@pytest.mark.skipif(TORCH < 8, reason="torch has no out_dtype")
def test_halves_multiplied_into_float32():
    a = torch.full((2, 2), 300.0).half().cuda()  # the sums overflow in float16
    found = [
        torch.mm(a, a, out_dtype=torch.float32),
        torch.bmm(a[None], a[None], torch.float32)[0],
        torch.addmm(a, a, a, out_dtype=torch.float32, beta=0),
    ]
    assert [(t.dtype, t.tolist()) for t in found] == [(torch.float32, [[180000] * 2] * 2)] * 3


@pytest.mark.usefixtures("cuda")
def test_smaller_arguments():
    counts = torch.histc(torch.tensor([0, 1, 1, 3]).cuda(), bins=4, min=0, max=3)
    assert (counts.dtype, counts.is_mps, counts.tolist()) == (torch.int64, True, [1, 2, 0, 1])
    assert torch._softmax(torch.ones(4).half().cuda(), 0, True).dtype is torch.float32
    weight = nn.Parameter(torch.zeros(2).cuda())
    weight.grad = torch.tensor([3.0, 4]).cuda()
    nn.utils.clip_grad_norm_(weight, 1, foreach=True)
    nn.utils.clip_grad_value_(weight, 0.7, True)
    same(weight.grad, torch.tensor([0.6, 0.7]))
    torch.optim.Adam([{"params": [weight], "capturable": True}], lr=0.5).step()
    same(weight, torch.tensor([-0.5, -0.5]))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    "options", [{}, {"devices": [0]}, {"devices": ["cuda:0"], "device_type": "cuda"}]
)
def test_fork_rng_puts_the_gpus_stream_back(options):
    with torch.random.fork_rng(**options):
        inside = torch.rand(3, device="cuda")
    assert inside.tolist() == torch.rand(3, device="cuda").tolist()


@pytest.mark.usefixtures("cuda")
def test_one_rank_with_synchronized_batch_norm():
    x, plain = torch.randn(4, 3), nn.BatchNorm1d(3)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        norm = nn.SyncBatchNorm(3).cuda()
        same([norm(x.cuda()), norm.running_mean], [plain(x).detach(), plain.running_mean])
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_average(tmp_path):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        loss = torch.tensor([1.0 + 2 * dist.get_rank()], device="cuda")
        dist.all_reduce(loss, op=dist.ReduceOp.AVG, async_op=True).wait()
        assert loss.item() == 2
        dist.destroy_process_group()
    """
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    command(
        "-m",
        "mpsshim",
        "run",
        "--cuda",
        *launcher,
        "--nproc-per-node",
        2,
        script(tmp_path / "a.py", code),
    )


@pytest.mark.usefixtures("cuda")
def test_a_calculator_that_knows_only_cuda():
    """As in https://github.com/facebookresearch/fairchem/issues/815."""
    place = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    bond = torch.tensor([1.5], requires_grad=True, device=place)
    (slope,) = torch.autograd.grad(((bond - 1) ** 2).sum(), bond)
    assert slope.is_mps and slope.item() == 1


@pytest.mark.usefixtures("cuda")
def test_mps_is_asked_for_its_cuda_properties():
    """As in https://github.com/MouseLand/Kilosort/issues/834."""
    assert torch.cuda.get_device_properties(torch.device("mps")).total_memory > 0
    votes = torch.tensor([[0, 0, 0, 1, 1, 1], [2, 2, 1, 0, 1, 0]], device="mps")
    tally = torch.sparse_coo_tensor(votes, torch.ones(6, device="mps"), (2, 3)).to_dense()
    assert tally.is_mps and tally.argmax(1).tolist() == [2, 0]
