"""Under `exact`: making, converting, mixing, showing and saving float64 tensors."""

import asyncio
import copy
import io
import pickle
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import assert_as_on_cpu, command, f64, mps, recorded, run, script
from test_narrow_float64 import WAYS
from torch import nn

import mpsshim

F64 = torch.float64
FINE = 1 + 1e-12  # float32 makes it 1

pytestmark = pytest.mark.usefixtures("exact")


def wide(device, *shape):
    return (torch.rand(shape or (3,), dtype=F64) + 1).to(device)


def single(device, *shape):
    return (torch.rand(shape or (3,)) + 1).to(device)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_ask_for_float64(way):
    assert_as_on_cpu(WAYS[way])
    assert "narrowed" not in {event.kind for event in recorded()}


def written(target, write):
    """The target of a write, and whether the write returned it."""
    return target, write(target) is target


MIXES = {
    "promotion": lambda d: (wide(d) + single(d), single(d) * wide(d), wide(d) > single(d)),
    "0-dim": lambda d: (single(d) * wide(d)[0], single(d)[0] / wide(d)[0], single(d) ** wide(d)[0]),
    "0-dim, joined": lambda d: torch.hstack([single(d), wide(d)[0]]),
    "0-dim on the CPU": lambda d: single(d).sum() * torch.tensor(FINE, dtype=F64),
    "integers": lambda d: torch.arange(3, device=d) * wide(d)[0],
    "masks": lambda d: (single(d)[wide(d) > 1.5], torch.where(wide(d) > 1.5, single(d), 0.0)),
    "indices": lambda d: (single(d)[wide(d).argsort()], wide(d)[single(d).argsort()]),
    "mask arithmetic": lambda d: ((wide(d) > 1.5) * 0.5, (wide(d) > 1.5) & (single(d) > 1.5)),
    "casts": lambda d: (wide(d).float(), wide(d).half(), wide(d).long(), wide(d).type(torch.int32)),
    "like": lambda d: (single(d).to(wide(d)), single(d).type_as(wide(d)), wide(d).to(single(d))),
    "new": lambda d: (wide(d).new_ones(2), torch.zeros_like(wide(d), dtype=torch.float32)),
    "of a tensor": lambda d: (
        torch.as_tensor(wide(d)),
        torch.asarray(wide(d), dtype=torch.float32),
    ),
    "cat": lambda d: torch.cat([single(d), wide(d)]),
    "in place": lambda d: written(single(d), lambda t: t.add_(wide(d))),
    "in place, wide": lambda d: written(wide(d), lambda t: t.mul_(single(d))),
    "in a view": lambda d: written(single(d), lambda t: t[1:].mul_(wide(d)[1:])),
    "out": lambda d: written(single(d, 0), lambda t: torch.mul(wide(d), wide(d), out=t)),
    "out, wide": lambda d: written(wide(d), lambda t: torch.add(single(d), single(d), out=t)),
    "copy_": lambda d: (single(d).copy_(wide(d)), wide(d).copy_(single(d))),
    "assignment": lambda d: written(single(d), lambda t: t.__setitem__(slice(2), wide(d, 2))),
    "view by an index": lambda d: written(single(d, 3, 2), lambda t: t[wide(d).argmax()].zero_()),
    "view as": lambda d: written(single(d), lambda t: t.view_as(wide(d)).zero_()),
    "broadcast": lambda d: torch.broadcast_tensors(single(d), wide(d, 2, 3)),
    "foreach": lambda d: torch._foreach_mul([single(d), wide(d)], [single(d), single(d)]),
    "a float32 mask": lambda d: F.scaled_dot_product_attention(
        *wide(d, 3, 1, 2, 2), single(d, 2, 2)
    ),
    "losses": lambda d: (F.huber_loss(single(d), wide(d)), F.soft_margin_loss(single(d), wide(d))),
    "view of a reinterpretation": lambda d: written(
        wide(d), lambda t: t.view(torch.float32)[::2].zero_()
    ),
    "a complex part": lambda d: written(wide(d) * 1j, lambda t: setattr(t, "real", single(d))),
    "set_": lambda d: (
        written(wide(d) > 0, lambda t: (single(d) > 0).set_(t).zero_()),
        written(single(d) > 0, lambda t: (wide(d) > 0).set_(t).zero_()),
    ),
    "constructors": lambda d: (
        torch.autograd.Variable(wide(d)),
        torch.from_dlpack(wide(d)),
        single(d).new_tensor(wide(d)),
    ),
    "nested": lambda d: torch.nested.nested_tensor([wide(d, 2), wide(d)]).to_padded_tensor(0),
    "rows": lambda d: list(wide(d)),
    "fft": lambda d: torch.fft.rfft(wide(d, 8)),
    "seeded": lambda d: torch.randn(3, dtype=F64, device=d),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:To copy construct")
@pytest.mark.parametrize("mix", MIXES)
def test_beside_tensors_on_the_device(mix):
    assert_as_on_cpu(MIXES[mix])


def test_float32_results_are_really_on_the_device():
    x = wide("mps")
    for result in (x.float(), single("mps") * x[0], single("mps")[x > 0], (x > 0) * 0.5):
        assert type(result) is torch.Tensor and result.is_mps


def test_a_size_or_a_value_moves_no_result():
    n, value = wide("mps").argmax() + 1, wide("mps")[0]
    made = torch.zeros(n), torch.ones(2).repeat(n), torch.full((2,), value), torch.arange(n)
    assert all(t.is_cpu for t in made) and torch.zeros_like(value, device="cpu").is_cpu


def test_the_cpu_gets_copies():
    x = wide("mps")
    for home in (
        x.cpu(),
        x.to("cpu"),
        torch.as_tensor(x, device="cpu"),
        x.type(torch.DoubleTensor),
    ):
        assert type(home) is torch.Tensor and home.zero_().is_cpu and x.all()
    source = f64(1)
    source.to("mps").zero_()
    assert source.is_cpu and source.item() == 1


def test_a_cast_that_changes_nothing_returns_the_tensor():
    x = wide("mps")
    assert all(y is x for y in (x.double(), x.to("mps"), x.to(x), torch.as_tensor(x), x.type(F64)))


def test_where_the_cpu_refuses_the_mix_float64_is_narrowed_and_recorded():
    layer, data = nn.Linear(3, 2), wide("cpu")
    expected = layer(data.float())
    torch.testing.assert_close(layer.to("mps")(data.to("mps")).cpu(), expected)
    assert torch.lerp(single("mps"), wide("mps"), 0.5).dtype is torch.float32
    assert [e.kind for e in recorded()].count("narrowed") == 2
    with pytest.raises(RuntimeError, match="size of tensor"):
        single("mps", 2) + wide("mps", 3)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_float64_data_into_a_float32_recurrent_layer(kind):
    layer, data = kind(3, 2), wide("cpu", 4, 3)
    expected = layer(data.float())[0]
    torch.testing.assert_close(layer.to("mps")(data.to("mps"))[0].cpu(), expected)
    assert "narrowed" in {event.kind for event in recorded()}
    with pytest.raises(RuntimeError, match="input_size"):
        layer(wide("mps", 4, 5))


def test_the_class_of_a_hosted_tensor_hosts_nothing_else():
    kind = type(nn.Parameter(wide("mps")))
    assert [type(kind(data)) for data in (wide("cpu"), single("mps"))] == [nn.Parameter] * 2
    assert type(kind(wide("mps"))) is kind and type(wide("mps"))([1.0]).is_cpu


def test_a_wide_target_is_never_narrowed():
    target = f64(FINE, FINE).to("mps")
    target.index_add_(0, mps(0), mps(1.0))
    assert target.tolist() == [FINE + 1, FINE]


def test_a_float32_prediction_against_a_float64_target():
    prediction = mps(1.0, 2.0).requires_grad_()
    F.mse_loss(prediction, f64(0, 0).to("mps")).backward()
    assert prediction.grad.tolist() == [1, 2]


def test_what_it_says_of_itself():
    x = f64(0.5, 2).to("mps")
    assert (x.device, x.is_mps, x.is_cpu, x.get_device()) == (mps(1).device, True, False, 0)
    assert x.type() == "torch.mps.DoubleTensor" and f"{x[0]:.2f}" == "0.50"
    assert repr(x) == f"{x}" == "tensor([0.5000, 2.0000], device='mps:0', dtype=torch.float64)"
    assert repr(nn.Parameter(x)).startswith("Parameter containing:\ntensor([0.5000")
    assert "grad_fn=<MulBackward0>" in repr(x.requires_grad_() * 2)


def test_numpy_is_refused_as_for_any_mps_tensor():
    x = f64(FINE).to("mps")
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match="can't convert mps:0"):
            convert(x)
    x.numpy(force=True)[0] = 0
    mpsshim.enable("device_align")
    assert np.asarray(x).tolist() == x.numpy().tolist() == [FINE]


def test_packed_sequences_keep_their_lengths_on_the_cpu():
    def program(device):
        lstm = nn.LSTM(2, 2).to(device, F64)
        packed = nn.utils.rnn.pack_padded_sequence(wide(device, 3, 2, 2), [3, 2])
        padded, lengths = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])
        return padded, lengths.is_cpu

    assert_as_on_cpu(program)


class Tagged(torch.Tensor):
    def new_empty(self, size):  # deepcopy needs it
        return super().new_empty(size).as_subclass(Tagged)


def test_other_subclasses_keep_their_class():
    def program(device):
        x = wide(device).as_subclass(Tagged)
        results = x * 2, single(device).as_subclass(Tagged).double() / 3, single(device) + x
        results += (copy.deepcopy(x), x.float(), pickle.loads(pickle.dumps(x)))
        return results, [isinstance(t, Tagged) for t in results]

    assert_as_on_cpu(program)


def test_mps_generators_are_reproducible():
    def draw():
        generator = torch.Generator("mps").manual_seed(1)
        first = torch.randn(4, dtype=F64, device="mps", generator=generator)
        return torch.stack([first, first.clone().normal_(generator=generator)])

    assert draw().equal(draw()) and draw().unique().numel() == 8


def test_default_device_and_dtype():
    def program(device):
        torch.set_default_dtype(F64)
        with torch.device(device):
            layer = nn.Linear(2, 2)
            return layer(torch.tensor([0.1, 0.2]) + torch.arange(2) / 3), torch.eye(2).det()

    assert_as_on_cpu(program)


def test_with_the_cuda_patch():
    mpsshim.enable("cuda")
    x = f64(FINE).cuda() + torch.zeros(1, dtype=F64, device="cuda")
    assert x.is_cuda and x.cuda() is x and x.item() == FINE


def test_with_verify():
    mpsshim.enable("verify")
    x = f64(FINE, 2).to("mps").requires_grad_()
    (x * x * mps(1.0, 1.0)).float().sum().backward()
    assert x.grad.tolist() == [2 * FINE, 4] and "finding" not in {e.kind for e in recorded()}


def test_it_outlives_the_patches():
    x = f64(FINE).to("mps")
    mpsshim.disable()
    assert (x * mps(2.0)).cpu().item() == 2 * FINE and x.float().is_mps
    assert torch.autograd.Variable(torch.Tensor([2])).item() == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "grad", "to", "numpy", "zeros", "_foreach_mine"])
def test_a_function_of_the_programs_may_have_any_name(name):
    def function(x, others):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(function, (x,), x, others)
        return x + sum(others)

    function.__name__ = name
    assert_as_on_cpu(lambda d: (function(wide(d), [1]), function(wide(d), [single(d), wide(d)])))


def test_a_method_that_the_program_has_replaced(monkeypatch):
    original = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", cpu := lambda t: original(t))
    cpu.__name__ = "cpu"
    assert wide("mps").cpu().is_cpu


# Files


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("source", ["cpu", "mps"])
@pytest.mark.parametrize("location", [None, "cpu", "mps"])
def test_checkpoints(zipped, source, location):
    base = f64(FINE, 2, 3).to(source)
    state = {"base": base, "view": base[1:], "parameter": nn.Parameter(base * 2)}
    data = saved(state, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(data), map_location=location, weights_only=zipped)
    assert b"mpsshim" not in data and isinstance(loaded["parameter"], nn.Parameter)
    for name, t in loaded.items():
        assert (t.device.type, t.tolist()) == (location or source, state[name].tolist())
    loaded["base"].zero_()
    assert not loaded["view"].any() and vars(loaded["base"]) == {}


@pytest.mark.slow
def test_a_whole_model_loads_without_the_shim_or_a_device(tmp_path):
    model = nn.Sequential(nn.Linear(2, 1), nn.LayerNorm(1)).to("mps", F64)
    torch.save(model, tmp_path / "model")
    code = "import torch; print(torch.load('model', weights_only=False)[0].weight.tolist())"
    assert run(code, cwd=tmp_path, MPSSHIM_SIMULATE=None).stdout == f"{model[0].weight.tolist()}\n"
    again = torch.load(tmp_path / "model", weights_only=False)
    assert again[0].weight.is_mps and again[0].weight.equal(model[0].weight)


def test_safetensors(tmp_path):
    safetensors.torch.save_file({"x": f64(FINE).to("mps")}, tmp_path / "file")
    x = safetensors.torch.load_file(tmp_path / "file", device="mps")["x"]
    assert x.is_mps and x.item() == FINE


def test_deepcopy():
    model = nn.Linear(2, 2).to("mps", F64)
    model.register_buffer("scale", wide("mps"))
    model.tied = model.weight
    twin = copy.deepcopy(model)
    assert twin.tied is twin.weight and isinstance(twin.weight, nn.Parameter)
    twin.scale.zero_()
    assert twin.weight.equal(model.weight) and twin.scale.is_mps and model.scale.all()


# Modes


def test_regions(monkeypatch):
    monkeypatch.delenv("MPSSHIM_FLOAT64")
    seen = []

    def dtype():
        seen.append(f64(1).to("mps").dtype)

    with mpsshim.float64("Exact "):
        kept = f64(FINE).to("mps")
        dtype()
        mpsshim.float64("narrow")(dtype)()
        thread = threading.Thread(target=dtype)
        thread.start()
        thread.join()
    dtype()
    assert seen == [F64, *[torch.float32] * 3]
    later = (kept.to("mps", F64) * f64(2).to("mps"), torch.zeros_like(kept, device="mps") + kept)
    assert [t.item() for t in later] == [2 * FINE, FINE]


def mode_here():
    return "exact" if f64(1).to("mps").dtype is F64 else "narrow"


def test_a_decorated_generator_is_in_the_region_and_its_caller_is_not():
    narrow = mpsshim.float64("narrow")

    @narrow
    def steps():
        sent = yield mode_here()
        with mpsshim.float64(sent):
            yield mode_here()
            yield mode_here()
        yield mode_here()

    generator = steps()
    assert (next(generator), mode_here(), generator.send("exact")) == ("narrow", "exact", "exact")
    with narrow, narrow:
        assert (next(generator), next(generator), mode_here()) == ("exact", "narrow", "narrow")
    generator.close()
    assert mode_here() == "exact"


def test_decorated_coroutines():
    @mpsshim.float64("narrow")
    async def later():
        await asyncio.sleep(0)
        return mode_here()

    @mpsshim.float64("narrow")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield mode_here()

    async def main():
        unfinished = stream()
        first = await unfinished.__anext__()
        await unfinished.aclose()
        return first, await later(), [(mode, mode_here()) async for mode in stream()]

    assert asyncio.run(main()) == ("narrow", "narrow", [("narrow", "exact")] * 2)


def test_a_wrong_mode():
    with pytest.raises(ValueError, match="did you mean 'exact'"):
        mpsshim.float64("exakt")
    with pytest.raises(TypeError, match="takes a mode"):
        mpsshim.float64(len)


@pytest.mark.slow
def test_the_flag_reaches_child_processes(tmp_path):
    code = """
        import subprocess, sys
        child = "import torch; print(torch.ones(1, device='mps').double().dtype)"
        subprocess.run([sys.executable, "-c", child])
    """
    path = script(tmp_path / "parent.py", code)
    assert command("-m", "mpsshim", "run", "--float64", "exact", path).stdout == "torch.float64\n"
    assert (
        "did you mean exact"
        in command("-m", "mpsshim", "run", "--float64=exa", path, status=None).stderr
    )
