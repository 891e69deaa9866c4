import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, counting, fails_without_patch, recorded, run, same
from torch import nn

import mpsshim
from mpsshim.dtypes.hosted.tensor import Hosted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls all of this a beta
HAS_COO = TORCH >= 9
DENSE = torch.tensor([[0, 3.0, 0, 0], [1, 0, 0, 2], [0, 0, 0, 0], [0, 5, 4, 0]])
LAYOUTS = {
    "coo": {"layout": torch.sparse_coo},
    "csr": {"layout": torch.sparse_csr},
    "csc": {"layout": torch.sparse_csc},
    "bsr": {"layout": torch.sparse_bsr, "blocksize": (2, 2)},
    "bsc": {"layout": torch.sparse_bsc, "blocksize": (2, 2)},
}


def ramp(device, *shape):
    return torch.linspace(0.1, 1, torch.Size(shape).numel()).view(shape).to(device)


def csr(device):
    return DENSE.to_sparse_csr().to(device)


def coo(device):
    return DENSE.to_sparse().to(device)


def nested(device):
    return torch.nested.nested_tensor([DENSE[:1], DENSE[1:]], device=device)


def readable(t):
    t = t.detach().cpu()
    return t.to_padded_tensor(0.0) if t.is_nested else t.to_dense()


def assert_as_on_cpu(program):
    torch.manual_seed(0)
    expected = torch.utils._pytree.tree_leaves(program("cpu"))
    torch.manual_seed(0)
    for got, wanted in zip(torch.utils._pytree.tree_leaves(program("mps")), expected, strict=True):
        assert (str(got.device), got.layout, got.dtype) == ("mps:0", wanted.layout, wanted.dtype)
        same(readable(got), readable(wanted))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_moves_and_is_made_and_densifies_onto_the_real_device(name):
    def program(device):
        moved = DENSE.to_sparse(**LAYOUTS[name]).to(device)
        return moved, moved.to_dense(), DENSE.to(device).to_sparse(**LAYOUTS[name]), moved * 2

    is_native = name == "coo" and HAS_COO
    if not is_native:
        with fails_without_patch(NotImplementedError):
            program("mps")
    mpsshim.enable("sparse")
    assert_as_on_cpu(program)
    moved, dense, *_ = program("mps")
    assert isinstance(moved, Hosted) != is_native and type(dense) is torch.Tensor
    is_complete = is_native and TORCH >= 10  # 2.9 cannot multiply a COO tensor
    assert {event.patch for event in recorded()} == (set() if is_complete else {"sparse"})
    assert not any("float64" in event.what for event in recorded())


def under_default_device(device):
    with torch.device(device):
        return torch.sparse_csr_tensor([0, 1, 2], [0, 1], [1.0, 2.0]), torch.sparse_coo_tensor(
            [[0]], [1.0]
        )


def in_place(device):
    a, dense = csr(device), ramp(device, 4, 4)
    a.values().mul_(2)
    a.detach().values().add_(1)
    dense += a.mul_(3)
    dense.addmm_(coo(device), ramp(device, 4, 4))
    return a, dense


def with_gradients(make):
    def program(device):
        values, x = ramp(device, 5).requires_grad_(), ramp(device, 4, 3).requires_grad_()
        y = torch.sparse.mm(make(device, values), x)
        return y, torch.autograd.grad(y.square().sum(), [values, x])

    return program


def sparse_leaf(device):
    leaf = csr(device).requires_grad_()
    (leaf @ ramp(device, 4, 2)).square().sum().backward()
    return leaf.grad


def through_a_layer(device):
    layer = nn.Linear(4, 2).to(device)
    padded = F.relu(layer(nested(device))).to_padded_tensor(0.0)
    padded.square().sum().backward()
    return padded, layer.weight.grad


def through_attention(device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(device).eval()
    with torch.no_grad():
        return layer(x := nested(device)), layer.self_attn(x, x, x, need_weights=False)[0]


def in_a_module(device):
    module = nn.Module()
    module.register_buffer("adjacency", DENSE.to_sparse_csr())
    module.weight = nn.Parameter(DENSE.to_sparse())
    module.to(device)
    module.load_state_dict(module.state_dict())
    torch.sparse.mm(module.weight, module.adjacency @ ramp(device, 4, 2)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return module.adjacency, module.weight, copy.deepcopy(coo(device))


def saved(device, **options):
    torch.save([csr(device), coo(device)], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def made_of(values, layout="csr"):
    device, pattern = values.device, DENSE.to_sparse(**LAYOUTS[layout])
    if layout == "coo":
        return torch.sparse_coo_tensor(
            pattern.indices().to(device), values, (4, 4), is_coalesced=True
        )
    indices = pattern.crow_indices().to(device), pattern.col_indices().to(device)
    return torch.sparse_csr_tensor(*indices, values)


def dense_gradients(device):
    """The product's gradient for its sparse operand is dense, and must pass the moves."""
    x, values = ramp(device, 4, 4).requires_grad_(), ramp(device, 4, 2)
    (x.to_sparse_csr() @ values).square().sum().backward()
    leaf = csr(device).requires_grad_()
    (leaf.cpu().to(device) @ values).square().sum().backward()
    return x.grad, leaf.grad.to_dense()


PROGRAMS = {
    "made of a CPU tensor": lambda d: [
        make(csr("cpu"), device=d) for make in (torch.as_tensor, torch.asarray, torch.zeros_like)
    ],
    "repeated, unsorted and no columns": lambda d: [
        torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1.0, 2, 4], device=d).to_dense(),
        torch.zeros(2, 3).to_sparse_csr().to(d).to_dense(),
    ],
    "dense gradients": dense_gradients,
    "views": lambda d: [csr(d).t(), coo(d).T, coo(d).unsqueeze(0), torch.stack([coo(d)] * 2)],
    "constructors": lambda d: [
        torch.sparse_csr_tensor([0, 1, 2], [0, 1], [1.0, 2.0], device=d),
        torch.sparse_coo_tensor(torch.tensor([[0, 2]]).to(d), ramp(d, 2), (4,)),
        torch.sparse_compressed_tensor([0, 1], [0], [1.0], layout=torch.sparse_csc, device=d),
        torch.sparse_coo_tensor(csr(d).col_indices()[None], csr(d).values()),
        torch.zeros(2, 2, layout=torch.sparse_coo, device=d),
        torch.sparse.spdiags(ramp(d, 1, 3), torch.tensor([0]).to(d), (3, 3)),
    ],
    "a default device": under_default_device,
    "conversions": lambda d: [
        coo(d).to_sparse_csr(),
        csr(d).to_sparse(),
        csr(d).half(),
        csr(d).t(),
    ],
    "integer counts": lambda d: DENSE.int().to_sparse_csr().to(d).to_dense() * ramp(d, 4),
    "products": lambda d: [
        csr(d) @ ramp(d, 4, 2),
        ramp(d, 2, 4) @ csr(d),
        csr(d) @ ramp(d, 4),
        torch.sparse.mm(csr(d), ramp(d, 4, 2), "mean"),
        torch.sparse.mm(coo(d), coo(d)),
        torch.addmm(ramp(d, 4, 2), csr(d), ramp(d, 4, 2)),
        torch.sparse.sampled_addmm(csr(d), ramp(d, 4, 2), ramp(d, 2, 4)),
        torch.hspmm(coo(d), ramp(d, 4, 2)),
    ],
    "pointwise and sums": lambda d: [
        csr(d).log1p(),
        csr(d).sum(),
        ramp(d, 4, 4) + csr(d),
        ramp(d, 4, 4).sparse_mask(csr(d)),
        torch.sparse.softmax(coo(d), 1),
        torch.sparse.sum(coo(d) * coo(d), 1),
        coo(d).index_select(0, torch.tensor([1, 3]).to(d)),
    ],
    "in place": in_place,
    "gradients of CSR": with_gradients(
        lambda d, v: torch.sparse_csr_tensor(csr(d).crow_indices(), csr(d).col_indices(), v, (4, 4))
    ),
    "gradients of COO": with_gradients(
        lambda d, v: torch.sparse_coo_tensor(coo(d).indices(), v, (4, 4)).coalesce().relu()
    ),
    "a sparse leaf": sparse_leaf,
    "nested": lambda d: [
        nested(d) * 2,
        nested("cpu").to(d).unbind()[1],
        torch.nested.as_nested_tensor([ramp(d, 2), ramp(d, 3)]).to_padded_tensor(0.0),
    ],
    "nested, through a layer": through_a_layer,
    "nested, through attention": through_attention,
    "in a module": in_a_module,
    "saved": lambda d: [saved(d), saved("cpu", map_location=d), saved(d, map_location=d)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_the_cpus_results(name):
    with fails_without_patch():
        PROGRAMS[name]("mps")
    mpsshim.enable("sparse")
    assert_as_on_cpu(PROGRAMS[name])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimize",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.5),
        lambda p: torch.optim.SparseAdam(p, 0.1),
        lambda p: torch.optim.Adagrad(p, 0.1),
    ],
    ids=["SGD", "SparseAdam", "Adagrad"],
)
def test_sparse_embedding_gradients(kind, optimize):
    def train(device):
        table = kind(10, 3, sparse=True).to(device)
        optimizer = optimize(table.parameters())
        for step in range(4):
            optimizer.zero_grad()
            rows = table(torch.tensor([[step, 1, 1], [7, 2, step]], device=device))
            assert type(rows) is torch.Tensor
            (rows * ramp(device, 3)).square().sum().backward()
            optimizer.step()
        return table.weight, table.weight.grad

    mpsshim.enable("sparse", "missing_ops")
    assert_as_on_cpu(train)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_sparse_tensor_shares_the_values_that_it_was_made_of(layout, context):
    def program(device):
        values, seen = ramp(device, 5), []
        a = made_of(values, layout)
        b = made_of(a.values(), layout)
        for write in (
            lambda: values.mul_(2),
            lambda: values.data[1:].add_(1),
            lambda: a.values()[:2].neg_(),
            lambda: b.values().mul_(3),
        ):
            write()
            seen += [values.clone(), a * 2, b.t() @ ramp(device, 4, 2)]
        for dumps in (pickle.dumps, ForkingPickler.dumps):
            values.add_(1)
            seen.append(pickle.loads(dumps(a)).clone())
        return seen

    mpsshim.enable()
    with context():
        assert_as_on_cpu(program)


def test_a_table_keeps_its_aliases_and_may_be_used_before_its_lookup():
    def program(device):
        table = nn.Embedding(6, 3, sparse=True).to(device)
        state = table.state_dict()
        (table.weight.square().sum() + table(torch.tensor([1], device=device)).sum()).backward()
        torch.optim.SGD(table.parameters(), 0.1).step()
        return state["weight"]

    mpsshim.enable()
    assert_as_on_cpu(program)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_only_the_rows_of_a_table_cross_even_after_a_checkpoint(kind):
    mpsshim.enable()
    table, rows = nn.Embedding(10**4, 4, sparse=True, device="mps"), torch.tensor([1], device="mps")
    optimizer = kind(table.parameters())

    def crossed_in_a_step():
        before = sum(event.bytes for event in recorded() if event.kind == "moved")
        optimizer.zero_grad()
        table(rows).sum().backward()
        optimizer.step()
        assert table.weight.index_select(0, rows).shape == (1, 4)
        return sum(event.bytes for event in recorded() if event.kind == "moved") - before

    assert crossed_in_a_step() < 1000
    optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    assert crossed_in_a_step() < 1000


def test_the_old_file_format_is_refused_rather_than_read_before_its_values():
    mpsshim.enable()
    torch.save(csr("cpu"), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="map_location='cpu'"):
        torch.load(io.BytesIO(file.getvalue()), "mps", weights_only=False)


@pytest.mark.parametrize("mode", ["narrow", "exact"])
def test_float64_arrays_as_scipy_has_them(mode):
    mpsshim.enable()
    with mpsshim.float64(mode):
        made = torch.sparse_coo_tensor(np.array([[0, 2]]), np.array([0.5, 2]), device="mps")
    assert made.is_mps and made.dtype is (torch.float32 if mode == "narrow" else torch.float64)
    assert made.to_dense().tolist() == [0.5, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["narrow", "exact"])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_float64_values_follow_the_mode(mode, layout):
    mpsshim.enable()
    with mpsshim.float64(mode):
        moved = DENSE.double().to_sparse(**LAYOUTS[layout]).to("mps")
        product = moved.double() @ DENSE.double().to("mps")
    assert moved.dtype is (torch.float32 if mode == "narrow" else torch.float64)
    same(product, DENSE @ DENSE)


def test_a_column_out_of_range_is_torchs_error():
    mpsshim.enable("sparse")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 2), device="mps").to_dense()


def test_ruined_values_are_warned_of():
    mpsshim.enable()
    with pytest.warns(mpsshim.PrecisionWarning, match="zero"):
        (DENSE.double() * 1e-60).to_sparse_csr().to("mps")


@pytest.mark.simulator
def test_nothing_is_densified():
    size = 10**6  # 4 TB if dense
    huge = torch.sparse_coo_tensor([[0, size - 1], [1, 2]], [2.0, 3.0], (size, size))
    mpsshim.enable()
    ones = torch.ones(size, 1, device="mps")
    with counting() as used:
        moved = huge.to_sparse_csr().to("mps")
    assert used["transfers"] == 0 and "nnz=2" in repr(moved) and "mps:0" in repr(moved)
    assert ((moved * 2) @ ones).sum().item() == 10
    assert max(event.bytes for event in recorded()) < 100 * size


def test_a_move_is_a_copy_and_cpu_tensors_are_left_alone():
    mpsshim.enable("sparse")
    source = DENSE.to_sparse_csr()
    moved = source.to("mps")
    moved.values().zero_()
    assert moved.to("mps") is moved and type(moved.cpu()) is torch.Tensor
    assert source.to_dense().equal(DENSE) and type(source.to(torch.float64)) is torch.Tensor


def test_strict_forbids_it(monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    mpsshim.enable("sparse")
    with pytest.raises(mpsshim.StrictError, match="sparse tensor"):
        csr("mps")


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "torch.eye(2).to_sparse_csr().to('mps')",
        "torch.sparse_csr_tensor([0, 1], [0], [1.0], device='mps')",
        "torch.set_default_device('mps') or torch.sparse_csr_tensor([0, 1], [0], [1.0])",
        "torch.nested.nested_tensor([torch.ones(1)], device='mps')",
    ],
)
def test_a_sparse_tensor_may_be_the_first_on_the_device(first):
    assert run(f"import mpsshim, torch; print(({first}).device)").stdout == "mps:0\n"
