"""Two ranks over gloo. They share one pair of processes: this file, run as a script.

Each case runs on the CPU and then on MPS in the same ranks, and the results must agree.
"""

import contextlib
import copy
import datetime
import faulthandler
import json
import os
import re
import subprocess
import sys
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from helpers import SIMULATED, clean_environment, counting, only, recorded, same
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import mpsshim

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RANK = int(os.environ.get("RANK", "0"))
OTHER = 1 - RANK
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Maker:
    """Makes operands. Strided ones are views on MPS only: gloo misreads them on the CPU."""

    def __init__(self, device, dtype=torch.float32, strided=False):
        self.device, self.dtype, self.strided = device, dtype, strided

    def __call__(self, rows=2, seed=0):
        values = (torch.arange(rows * 3.0).view(rows, 3) + 10 * RANK + seed).double() * 1.1
        values = values.to(self.dtype)
        if not self.strided or self.device == "cpu":
            return values.to(self.device)
        return values.t().repeat_interleave(2, 0).contiguous().to(self.device)[::2].t()

    def pair(self):
        return [self(seed=50), self(seed=70)]


def outcome(program, make):
    try:
        return program(make)
    except RuntimeError as error:  # an op that this release's gloo lacks
        assert re.search("support|Cannot use|can't be cast", str(error)), error
        return str(error).splitlines()[0]


def agree(program, dtype=torch.float32, strided=False, exact=False, device="mps"):
    expected = tree_leaves(outcome(program, Maker("cpu", dtype)))
    actual = tree_leaves(outcome(program, Maker(device, dtype, strided)))
    tolerances = {"rtol": 1e-12, "atol": 1e-12} if exact else {"rtol": 1e-4, "atol": 1e-5}
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert got.device.type == "mps", program.__name__
            assert got.dtype == wanted.dtype or (wanted.dtype is torch.float64 and not exact)
            torch.testing.assert_close(got.cpu(), wanted, check_dtype=False, **tolerances)
        else:
            assert got == wanted, program.__name__


def called(function, target, *args, **kwargs):
    if (work := function(target, *args, **kwargs)) is not None:
        work.wait()
    return target


def collectives(**options):
    def reduce(make):
        result = called(dist.reduce, make(), 1, **options)
        return result if RANK == 1 else None

    def gather(make):
        gathered = make.pair() if RANK == 0 else None
        called(dist.gather, make(), gathered, 0, **options)
        return gathered

    return [
        reduce,
        gather,
        lambda make: called(dist.all_reduce, make(), **options),
        lambda make: called(dist.all_reduce, make(), dist.ReduceOp.AVG, **options),
        lambda make: called(dist.all_reduce_coalesced, [make(), make(3)], **options),
        lambda make: called(dist.broadcast, make(), 1, **options),
        lambda make: called(dist.all_gather, make.pair(), make(), **options),
        lambda make: called(dist.all_gather_into_tensor, make(4), make(), **options),
        lambda make: called(dist.all_gather_coalesced, [[make()], [make()]], [make()], **options),
        lambda make: called(dist.scatter, make(), make.pair() if RANK else None, 1, **options),
        lambda make: called(dist.reduce_scatter, make(), make.pair(), **options),
        lambda make: called(dist.reduce_scatter_tensor, make(), make(4), **options),
        lambda make: called(dist.all_to_all, make.pair(), [make(), make(seed=3)], **options),
        lambda make: called(dist.all_to_all_single, make(), make(seed=5), **options),
    ]


def point_to_point(make):
    blocking, posted, batched = make(), make(), make()
    source = dist.recv(blocking) if RANK == 0 else dist.send(make(seed=1), 0)
    for work in [dist.irecv(posted, OTHER), dist.isend(make(seed=2), OTHER)]:  # both receive first
        work.wait()
    batch = [dist.P2POp(dist.irecv, batched, OTHER), dist.P2POp(dist.isend, make(seed=3), OTHER)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return source, blocking, posted, batched


def every_call(**how):
    for program in (*collectives(), *collectives(async_op=True), point_to_point):
        agree(program, **how)


def signal(key):
    dist.distributed_c10d._get_default_store().set(key, "1")


def wait_for(key):
    dist.distributed_c10d._get_default_store().wait([key])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(3))

    def forward(self, x, heads):
        x = self.body(x)
        return sum(self.heads[index](x) for index in heads)


def training(heads=(0, 1, 2), hook=None, accumulate=False, uneven=False, **options):
    def train(make):
        torch.manual_seed(RANK)  # so that the weights have to be broadcast
        network = Network().to(make.dtype).to(make.device)
        on_gpu = {"device_ids": [RANK], "output_device": RANK} if "cuda" in make.device else {}
        model = DistributedDataParallel(network, **{"bucket_cap_mb": 1e-4} | on_gpu | options)
        if hook:
            hook(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with model.join(divide_by_initial_world_size=False, enable=uneven):
            for _ in range(3 + RANK * uneven):
                optimizer.zero_grad()
                x = torch.randn(6, 3, dtype=make.dtype).to(make.device)
                if accumulate:
                    with model.no_sync():
                        model(x * 2, heads).square().mean().backward()
                model(x, heads).square().mean().backward()
                optimizer.step()
        return list(network.state_dict().values())

    return train


@contextlib.contextmanager
def also(*patches):
    mpsshim.enable(*patches)
    try:
        yield
    finally:
        mpsshim.disable(*patches)


@case
def every_call_in_float32():
    every_call()


@case
def strided_and_other_dtypes():
    every_call(strided=True)
    every_call(dtype=torch.int64)
    for dtype in (torch.float16, torch.bool, torch.complex64):
        agree(lambda make: called(dist.all_reduce, make()), dtype)


@case
def operands_that_autograd_or_inference_mode_guards():
    def program(make):
        weight = nn.Parameter(make())
        loss = weight.square().sum()
        dist.all_reduce(weight)
        loss.backward()
        with torch.inference_mode():
            frozen = make()
        return weight.detach(), weight.grad, called(dist.all_reduce, frozen)

    agree(program)


@case
def objects():
    def program(make):
        gathered, shared = [None, None], [{"rank": RANK, "value": make()}]
        dist.all_gather_object(gathered, (RANK, make()))
        dist.broadcast_object_list(shared, 1, device=torch.device(make.device))
        return gathered, shared

    agree(program)


@case
def subgroups():
    alone, both = dist.new_group([1]), dist.new_group([0, 1], backend="cpu:gloo")
    agree(lambda make: called(dist.all_reduce, make(), group=alone))
    agree(lambda make: called(dist.all_reduce, make(), group=both))


@case
def an_asynchronous_call_does_not_wait_for_the_other_rank():
    total = torch.ones(2, device="mps")
    if RANK == 1:
        wait_for("posted")
    work = dist.all_reduce(total, async_op=True)
    future = work.get_future()
    if RANK == 0:
        assert not work.is_completed() and not future.done()
        signal("posted")
    assert future.wait()[0].is_mps and total.tolist() == [2, 2]


@case
def every_way_to_learn_that_a_call_is_done():
    def poll(is_done):
        while not is_done():
            os.sched_yield()

    threads = []
    for finish in (
        lambda work: poll(work.is_completed),
        lambda work: poll(work.get_future().done),
        lambda work: torch.futures.wait_all([work.get_future()]),
        lambda work: work.get_future().then(lambda _: threads.append(threading.get_ident())).wait(),
        lambda work: dist.barrier(),
        lambda work: dist.all_reduce(torch.ones(1, device="mps")),
    ):
        total = torch.ones(2, device="mps")
        work = dist.all_reduce(total, async_op=True)
        finish(work)
        assert total.tolist() == [2, 2]
        total += 1
        work.wait()  # writes nothing a second time
        assert work.result()[0].tolist() == total.tolist() == [3, 3]
    assert threads == [threading.get_ident()]


@case
def the_value_of_a_future():
    for program in (
        lambda make: dist.broadcast(make(), 0, async_op=True),
        lambda make: dist.all_gather(make.pair(), make(), async_op=True),
        lambda make: dist.all_gather_into_tensor(make(4), make(), async_op=True),
    ):
        agree(lambda make, program=program: program(make).get_future().wait())


@case
def functional_and_differentiable_collectives():
    import torch.distributed._functional_collectives as functional
    import torch.distributed.nn.functional as differentiable

    def program(make):
        world, x = dist.group.WORLD, make().requires_grad_()
        results = [
            functional.all_reduce(make(), "sum", world) + 0,
            functional.all_gather_tensor(make(), 0, world) + 0,
            functional.reduce_scatter_tensor(make(), "sum", 0, world) + 0,
        ]
        (differentiable.all_reduce(x) * differentiable.broadcast(x, 0)).sum().backward()
        return results, x.grad

    agree(program)


@case
def a_device_mesh():
    def program(make):
        mesh = dist.device_mesh.init_device_mesh(make.device, (2,))
        return called(dist.all_reduce, make(), group=mesh.get_group())

    agree(program)


@case
def sparse_gradients():
    def program(make):
        model = DistributedDataParallel(nn.Embedding(5, 2, sparse=True).to(make.device))
        model(torch.tensor([RANK, 3]).to(make.device)).sum().backward()
        total = called(dist.all_reduce, Maker("cpu")().to_sparse().to(make.device))
        return model.module.weight.grad.to_dense(), total.to_dense()

    with also("sparse"):
        agree(program)


@case
def two_ranks_reach_the_weights_of_one_process():
    torch.manual_seed(0)
    whole, data = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(2, 8, 3)
    part = DistributedDataParallel(copy.deepcopy(whole).to("mps"))
    for model, x in ((whole, data), (part, data[RANK].to("mps"))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
    same(list(part.parameters()), list(whole.parameters()))


@case
def data_parallel_training():
    agree(training())
    agree(training(accumulate=True, gradient_as_bucket_view=True))
    agree(training(heads=[RANK], find_unused_parameters=True))
    agree(training(heads=[0], static_graph=True))
    agree(training(uneven=True))


@case
def communication_hooks():
    def power_sgd(model):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    for hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook):
        agree(training(hook=lambda model, hook=hook: model.register_comm_hook(None, hook)))
    # On the CPU its callbacks wait in gloo's two threads, so that several buckets can deadlock.
    agree(training(hook=power_sgd, bucket_cap_mb=1))
    assert all(t.isfinite().all() for t in training(hook=power_sgd)(Maker("mps")))


@case
def a_bucket_crosses_once_each_way():
    model = DistributedDataParallel(nn.Linear(3, 2).to("mps"))
    x = torch.ones(3, device="mps")
    for _ in range(2):  # the reducer settles on its buckets
        model(x).sum().backward()
    if SIMULATED:
        with counting() as used:
            model(x).sum().backward()
        assert used["transfers"] == 2
    assert any(e.patch == "distributed" and e.kind == "cpu" for e in recorded())


@case
def narrowed_float64():
    with also("narrow_float64"), mpsshim.float64("narrow"):
        every_call(dtype=torch.float64)
        agree(training(), torch.float64)


@case
def exact_float64():
    with also("narrow_float64"), mpsshim.float64("exact"):
        every_call(dtype=torch.float64, exact=True)
        every_call(dtype=torch.float64, exact=True, strided=True)
        for options in ({}, {"heads": [RANK], "find_unused_parameters": True}):
            agree(training(**options), torch.float64, exact=True)

        def hosted_beside_the_device(make):
            index, table = make().argmax(1) - 2 + RANK, torch.arange(4.0).to(make.device)
            before = table[index]
            dist.all_reduce(index)
            gathered = [torch.zeros(2, dtype=torch.int64, device=make.device) for _ in range(2)]
            return before, table[index], called(dist.all_gather, gathered, index)

        agree(hosted_beside_the_device, torch.float64)


@case
def checking_repeats_no_collective():
    with also("heal"):
        agree(training())


@case
def a_script_written_for_cuda():
    with also("cuda"):
        torch.cuda.set_device(RANK)
        group = dist.new_group(backend="nccl")
        dist.barrier(device_ids=[RANK])
        agree(training(process_group=group), device=f"cuda:{RANK}")


@case
def a_dead_rank_is_an_error():  # the last case
    model = DistributedDataParallel(nn.Linear(3, 2).to("mps"))
    loss = model(torch.ones(3, device="mps")).sum()
    dist.barrier()
    if RANK == 1:
        wait_for("past the barrier")
        print(json.dumps({"a_dead_rank_is_an_error": None}), flush=True)
        os._exit(0)
    signal("past the barrier")
    for call in (
        loss.backward,
        lambda: dist.all_reduce(loss.detach()),
        lambda: dist.all_reduce(loss.detach(), async_op=True).get_future().wait(),
    ):
        with pytest.raises(RuntimeError, match=r"gloo.*(closed|reset|Broken)"):
            call()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank printed for each case, and the report that they share."""
    folder = tmp_path_factory.mktemp("ranks")
    variables = only("distributed") | {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "MPSSHIM_REPORT": folder / "report.json",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    started = []
    try:
        for rank in range(2):
            with open(folder / f"{rank}.log", "w") as log:
                words = [sys.executable, "-W", "ignore", __file__, folder / "store"]
                environment = clean_environment(RANK=rank, **variables)
                started.append(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
        for process in started:
            process.wait(600)
    finally:
        for process in started:
            process.kill()
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", CASES)
def test_two_ranks(ranks, name):
    for rank in range(2):
        log = (ranks / f"{rank}.log").read_text()
        lines = [json.loads(line) for line in log.splitlines() if line.startswith(f'{{"{name}"')]
        assert lines, log
        assert lines[0][name] is None, lines[0][name]


@pytest.mark.xdist_group("ranks")
@pytest.mark.slow
def test_the_ranks_share_one_report(ranks):
    events = json.loads((ranks / "report.json").read_text())["events"]
    calls = {event["what"].split()[0] for event in events if event["patch"] == "distributed"}
    assert "recv_anysource" in calls  # which only rank 0 makes
    sends = {event["user_site"] for event in events if event["what"].startswith("send")}
    assert len(sends) == 3  # and one of these lines only rank 1 runs


if __name__ == "__main__":
    store, timeout = dist.FileStore(sys.argv[1], 2), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timeout)
    for name in sys.argv[2:] or CASES:
        faulthandler.dump_traceback_later(120, exit=True)  # a hang shows where it is
        try:
            CASES[name]()
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps({name: failure}), flush=True)
