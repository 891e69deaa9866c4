"""Real children. Starting one is slow, so each program tries several things."""

import pytest
from helpers import command, only, run, script

pytestmark = pytest.mark.slow

# The children get the shim only by unpickling a tensor.
SPAWNED = """
    import torch, warnings
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def act(policy):
        return policy(torch.ones(2, device=policy.weight.device)).tolist()

    def double(x):
        return x * 2

    def send_and_exit(rank, x, queue):
        queue.put(x)
        x.zero_()

    def described(t):
        return t.device.type, t.dtype, t.tolist()

    if __name__ == "__main__":
        import mpsshim
        spawn = torch.multiprocessing.get_context("spawn")
        policy = nn.Linear(2, 1, bias=False).to("mps")
        nn.init.ones_(policy.weight)
        x = torch.arange(4.0, device="mps")
        with spawn.Pool(1) as pool, warnings.catch_warnings(record=True) as caught:
            # https://github.com/pytorch/rl/issues/2858
            result = pool.apply_async(act, (policy.share_memory(),))
            doubled = pool.map_async(double, x.view(2, 2))
            nn.init.zeros_(policy.weight), x.add_(1)
            assert result.get(300) == [2.0] and "copies" in str(caught[0].message)
            assert described(torch.cat(doubled.get(300))) == ("mps", x.dtype, [0, 2, 4, 6])
            assert [t.item() for t in pool.map(double, x)] == [2, 4, 6, 8]
            assert not [w for w in caught if "two threads" in str(w.message)]
            assert "<unknown>:0" not in [event.site for event in mpsshim.report().events]

        mpsshim.enable("narrow_float64")
        with mpsshim.float64("exact"):
            fine = torch.full((4,), 1 + 1e-12, dtype=torch.float64, device="mps")
        options = {"multiprocessing_context": spawn, "persistent_workers": True, "timeout": 300}
        loader = DataLoader(TensorDataset(x, fine), 4, num_workers=1, pin_memory=True, **options)
        for _ in range(2):
            (batch,) = loader
            assert list(map(described, batch)) == [described(x), described(fine)]

        queue = spawn.Queue()
        torch.multiprocessing.spawn(send_and_exit, (x, queue))
        assert described(queue.get(timeout=300)) == described(x)
"""

FORKED = """
    import concurrent.futures, multiprocessing, threading, pytest, torch
    from torch.utils.data import DataLoader

    fork = multiprocessing.get_context("fork")
    names_spawn = lambda: pytest.raises(RuntimeError, match="'spawn'")

    def in_child(function):
        child = fork.Process(target=function)
        child.start()
        child.join()
        assert child.exitcode == 0

    def use():
        assert torch.ones(2, device="mps").sum() == 2

    def refused():
        with names_spawn():
            use()

    def after(touch):
        in_child(lambda: (touch(), in_child(refused)))

    def identity(x):
        return x

    def executor_copies_at_submit():
        with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
            executor.submit(int).result()  # it forks before there is a device
            x = torch.ones(2, device="mps")
            future = executor.submit(torch.add, x, other=x)
            x.zero_()
            assert future.result(300).is_mps and future.result().tolist() == [2, 2]
            with pytest.raises(RuntimeError, match="non-leaf"):
                executor.submit(identity, x.requires_grad_() * 2).result(300)

    def results_are_uploaded_by_whoever_asks():
        from mpsshim.patches.processes import cargo
        threads, unpack = [], cargo.unpack
        with fork.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
            executor.submit(int).result()
            cargo.unpack = lambda blocks: threads.append(threading.get_ident()) or unpack(blocks)
            lstm, x = torch.nn.LSTM(2, 2).to("mps"), torch.ones(1, 2, device="mps")
            copies = [
                pool.apply(identity, (lstm,)),
                *pool.map(identity, [lstm]),
                *pool.imap_unordered(identity, [lstm]),
                *executor.map(identity, [lstm]),
            ]
            assert threads == [threading.get_ident()] * 4
            pool.apply_async(identity, (lstm,), callback=copies.append).wait()
            assert [type(copy.bias_hh_l0) for copy in copies] == [torch.nn.Parameter] * 5
            for model in (lstm, *copies):
                model(x)[0].sum().backward()
                assert model.bias_hh_l0.grad.equal(lstm.bias_hh_l0.grad)

    def inherited():
        for op in (x.cpu, x.sum, x.zero_, x[0].item, lambda: x + x, torch.mps.synchronize,
                   lambda: torch.ones(1).to("mps"), lambda: fork.Queue().put(x)):
            with names_spawn():
                op()
        torch.manual_seed(1)
        assert torch.ones(2).sum() == 2 and x.shape == (2,)

    in_child(use)
    after(getattr(torch.mps, "is_available", torch.mps.device_count))  # new in torch 2.5
    torch.manual_seed(0)  # torch now calls every fork bad, but there is no device yet
    in_child(use)
    after(torch.backends.mps.is_available)
    after(use)
    in_child(executor_copies_at_submit)
    in_child(results_are_uploaded_by_whoever_asks)

    x = torch.ones(2, device="mps")
    in_child(inherited)
    options = {"num_workers": 1, "multiprocessing_context": fork, "timeout": 300}
    assert [b.tolist() for b in DataLoader(torch.arange(2), 2, **options)] == [[0, 1]]
    for batch_size in (2, None):
        with names_spawn():
            list(DataLoader([x, x], batch_size, **options))
    with fork.Pool(1) as pool, names_spawn():
        pool.map_async(torch.sum, [x]).get(300)
    with fork.Manager() as manager:  # it only keeps the tensor
        kept = manager.list([torch.nn.Parameter(x)])[0]
        assert kept.is_mps and type(kept) is torch.nn.Parameter and kept.tolist() == [1, 1]
"""


def test_pools_loaders_and_queues_with_spawned_children(tmp_path):
    variables = only("processes", "kernel_bugs") | {"MPSSHIM": None}  # the second watches threads
    command(script(tmp_path / "spawned.py", SPAWNED), **variables)


@pytest.mark.simulator  # forking is unsafe on a Mac
def test_forked_children():
    run(FORKED, **only("processes"))
