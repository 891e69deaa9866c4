"""What a message carries. These tests pickle and unpickle in one process."""

import io
import multiprocessing
import pickle
import threading
from multiprocessing.pool import ThreadPool
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import f64, fails_without_patch, mps, recorded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate
from torch.utils.data._utils import pin_memory, worker

import mpsshim
from mpsshim.dtypes.hosted import support
from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.patches.processes import cargo


class Tagged(torch.Tensor):
    pass


class OwnRecipe(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Weight(nn.Parameter):
    pass


def sent(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


@pytest.fixture
def patch():
    mpsshim.enable("processes")


@pytest.fixture(params=[torch.float32, torch.float64], ids=["device", "hosted"])
def dtype(request, patch):
    if request.param is torch.float64:
        request.getfixturevalue("exact")
    return request.param


def test_without_the_patch():
    with fails_without_patch(RuntimeError, match="only available on CPU"):
        sent(mps(1.0))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "uint8", "bool", "complex64"])
def test_values_and_dtypes(patch, name):
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).to("mps")
    for t in (x, x.T, x[1, 2], x[:0], x[:, 1], x[1].expand(2, 4), x.conj()):
        got = sent(t)
        assert (got.device, got.dtype, got.shape) == (t.device, t.dtype, t.shape)
        assert got.tolist() == t.tolist()


def test_conjugate_and_negative_views(patch):
    z = mps(1 + 2j).conj()
    assert [t.tolist() for t in sent([z, z.imag])] == [[1 - 2j], [-2.0]]


def test_a_model_and_its_optimizer_train_on_as_a_copy(dtype):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, dtype=dtype, device="mps")).square().sum().backward()
        optimizer.step()
        return model[0].weight.tolist()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to("mps", dtype)
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    before = step(model, optimizer)
    copy, its_optimizer, state = sent((model, optimizer, model.state_dict()))
    assert copy[0].weight is copy[1].weight and type(copy[0].weight) is type(model[0].weight)
    assert [p.requires_grad for p in copy.parameters()] == [True, True, False]
    assert {(p.device.type, p.dtype) for p in copy.parameters()} == {("mps", dtype)}
    after = step(copy, its_optimizer)
    assert model[0].weight.tolist() == before != after == state["1.weight"].tolist()
    assert step(model, optimizer) == after


def test_views_of_one_storage_stay_so_and_carry_only_what_they_reach(dtype):
    x = torch.arange(1e6, dtype=dtype, device="mps")
    message = ForkingPickler.dumps([x[5:9], x[7:11], x[-3:]])
    a, b, c = pickle.loads(message)
    a.zero_()
    assert b.tolist() == [0, 0, 9, 10] and c.tolist() == x[-3:].tolist() and x[7] == 7
    assert a.untyped_storage().data_ptr() == c.untyped_storage().data_ptr()
    assert len(message) < 1000 > len(ForkingPickler.dumps(x.view(10, -1)[:, 3]))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 8]), *[st.integers(0, 40)] * 3), max_size=5))
def test_any_views_see_each_others_writes_as_on_the_cpu(cuts):
    def views(base):
        kinds = {1: torch.uint8, 2: torch.int16, 8: torch.int64}
        return [base.view(kinds[size])[a : a + n : step % 3 + 1] for size, a, n, step in cuts]

    mpsshim.enable("processes")
    base = torch.arange(400).to(torch.uint8)
    expected, got = views(base), sent(views(base.to("mps")))
    for t in expected[:1] + got[:1]:
        t.fill_(3)
    assert [t.tolist() for t in got] == [t.tolist() for t in expected]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Tagged, OwnRecipe, Weight])
def test_subclasses_arrive_as_on_the_cpu(dtype, kind):
    def made(device):
        data = torch.tensor([1.0, 2.0], dtype=dtype, device=device)
        t = kind(data) if kind is Weight else data.as_subclass(kind)
        t.unit = "m"
        return t

    original, expected = made("mps"), sent(made("cpu"))
    got = sent(original)
    original.detach().zero_()
    assert isinstance(got, type(expected)) and got.requires_grad == expected.requires_grad
    assert (got.device.type, got.dtype, got.unit, got.tolist()) == ("mps", dtype, "m", [1, 2])


def test_a_subclass_with_slots(patch):
    t = mps(1.0).as_subclass(Slotted)
    t.unit = "m"
    got = sent(t)
    assert (type(got), got.unit, got.is_mps, got.item()) == (Slotted, "m", True, 1)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_module_keeps_its_device_and_dtype(dtype):
    layer = sent(nn.LazyBatchNorm1d(device="mps", dtype=dtype))
    layer(torch.ones(2, 3, device="mps", dtype=dtype))
    for t in (layer.weight, layer.running_mean):
        assert (t.device.type, t.dtype, t.shape) == ("mps", dtype, (3,))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("layout", ["coo", "csr", "nested"])
def test_hosted_tensors_of_other_layouts(exact, layout):
    dense = f64(0, 3, 1, 0).view(2, 2)
    make = {"coo": dense.to_sparse, "csr": dense.to_sparse_csr}.get(layout)
    t = make() if make else torch.nested.nested_tensor(list(dense))
    support.ensure()
    got = sent(host(t.requires_grad_()))
    assert isinstance(got, Hosted) and got.layout is t.layout and got.requires_grad
    with torch._C.DisableTorchFunction():
        assert (got.to_dense() if make else got.to_padded_tensor(0)).equal(dense)


def test_a_storage_and_a_file_that_cannot_be_rewound(patch, tmp_path):
    x = mps(1.0, 2.0)
    storage, view = sent((x.untyped_storage(), x[1:]))
    assert storage.device.type == "mps" and view.untyped_storage().data_ptr() == storage.data_ptr()
    with open(tmp_path / "message", "wb") as file:
        ForkingPickler(file).dump(x)
    assert pickle.loads((tmp_path / "message").read_bytes()).equal(x)


def test_a_default_device_changes_nothing(dtype):
    x = torch.ones(2, dtype=dtype, device="mps")
    with torch.device("mps"):
        assert sent(x).equal(x)


def test_a_tensor_with_a_history_is_refused_as_on_the_cpu(dtype):
    y = torch.ones(1, dtype=dtype, device="mps", requires_grad=True) * 2
    with pytest.raises(RuntimeError, match="non-leaf"):
        multiprocessing.get_context("spawn").Queue().put(y)


def test_cpu_tensors_are_still_shared_and_other_pickles_are_the_same():
    plain = {"a": [1, io.BytesIO]}
    expected = bytes(ForkingPickler.dumps(plain))
    mpsshim.enable("processes")
    x = torch.zeros(1).share_memory_()
    assert bytes(ForkingPickler.dumps(plain)) == expected
    sent(x).add_(1)
    assert not recorded()
    sent((x, mps(1.0, 2.0)))[0].add_(1)
    assert x == 2
    assert [(e.patch, e.bytes) for e in recorded()] == [("processes", 8)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
def test_put_copies_at_once_in_the_senders_thread(dtype, kind, monkeypatch):
    threads, pack = [], cargo.pack
    monkeypatch.setattr(cargo, "pack", lambda x: threads.append(threading.get_ident()) or pack(x))
    queue = getattr(multiprocessing.get_context("spawn"), kind)()
    layer = nn.Linear(1, 1).to("mps", dtype)
    for step in range(3):
        nn.init.constant_(layer.bias, step)
        queue.put({"model": layer})
    assert [queue.get(timeout=60)["model"].bias.item() for _ in range(3)] == [0, 1, 2]
    assert threads == [threading.get_ident()] * 3
    queue.close()


def test_a_pool_of_threads_gets_the_tensor_itself(patch):
    x = mps(1.0)
    with ThreadPool(1) as pool:
        assert pool.apply(id, (x,)) == id(x) == next(pool.imap(id, [x]))


def test_asking_for_shared_memory_warns(dtype):
    layer = nn.Linear(1, 1).to("mps", dtype)
    for share in (layer.share_memory, mps(1.0).untyped_storage().share_memory_):
        with pytest.warns(UserWarning, match="Other processes get copies") as caught:
            share()
        assert caught[0].filename == __file__
    moved = nn.Linear(1, 1).share_memory().to("mps", dtype)
    with pytest.warns(UserWarning, match="separate weights"):
        sent(moved)


def test_collating_in_a_worker_and_pinning(dtype, monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", object())
    rows = torch.arange(6, dtype=dtype, device="mps").view(3, 2)
    (batch,) = pin_memory.pin_memory(default_collate([(row,) for row in rows]))
    assert (batch.device.type, batch.dtype, batch.tolist()) == ("mps", dtype, rows.tolist())
