import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from helpers import TORCH, mps, needs, only, run, same
from torch import nn

import mpsshim

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def by_default():
    with torch.device("cuda"):
        return torch.ones(2)


WAYS = {
    "method": lambda: torch.ones(2).cuda(),
    "method with an index": lambda: torch.ones(2).cuda(0, non_blocking=True),
    "to": lambda: torch.ones(2).to("cuda:0", torch.float32),
    "to keyword": lambda: torch.ones(2).to(device=torch.device("cuda")),
    "factory": lambda: torch.ones(2, device="cuda"),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda"),
    "data": lambda: torch.as_tensor([1.0, 1.0], device="cuda:0"),
    "default device": by_default,
    "constructor": lambda: torch.cuda.FloatTensor([1, 1]),
    "constructor from NumPy": lambda: torch.cuda.FloatTensor(np.ones(2)),
    "constructor from a size": lambda: torch.cuda.FloatTensor(2).fill_(1),
    "type": lambda: torch.ones(2).long().type(torch.cuda.FloatTensor),
    "type by name": lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
    "module": lambda: nn.LayerNorm(2).cuda().weight,
    "module to": lambda: nn.LayerNorm(2).to("cuda").weight,
    "module built there": lambda: nn.LayerNorm(2, device="cuda").weight,
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(),
    "generator": lambda: torch.rand(
        2, device="cuda", generator=torch.Generator(device="cuda")
    ).ceil(),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_name_cuda(way):
    with pytest.raises((AssertionError, RuntimeError, TypeError, AttributeError)):
        WAYS[way]()
    mpsshim.enable("cuda")
    result = WAYS[way]()
    assert (str(result.device), result.tolist()) == ("mps:0", [1, 1])
    assert result.is_cuda and isinstance(result, torch.cuda.FloatTensor)


def test_the_usual_calls():
    mpsshim.enable("cuda")
    cuda = torch.cuda
    assert cuda.is_available() and (cuda.device_count(), cuda.current_device()) == (1, 0)
    cuda.manual_seed(1)
    first, state, second = (
        torch.rand(2, device="cuda"),
        cuda.get_rng_state(),
        torch.rand(2, device=0),
    )
    cuda.set_rng_state(state)
    same(torch.rand(2, device="cuda"), second)
    cuda.manual_seed_all(1)
    same(torch.rand(2, device="cuda"), first)
    cuda.reset_peak_memory_stats()
    start, end, stream = (
        cuda.Event(enable_timing=True),
        cuda.Event(enable_timing=True),
        cuda.Stream(),
    )
    assert isinstance(start, cuda.Event) and isinstance(stream, cuda.Stream)
    cuda.memory.reset_peak_memory_stats()
    start.record()
    with cuda.device(0), cuda.stream(stream):
        block = torch.ones(2**20, device="cuda")
    cuda.current_stream().wait_stream(stream)
    end.record()
    cuda.synchronize()
    cuda.empty_cache()
    total = cuda.get_device_properties(0).total_memory
    assert block.nbytes <= cuda.memory_allocated() <= cuda.max_memory_allocated() < total
    assert start.elapsed_time(end) > 0 and "MPS" in cuda.get_device_name()


@pytest.mark.skipif(TORCH < 5, reason="torch 2.4 has no autocast on MPS")
@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cuda"), lambda: torch.cuda.amp.autocast()]
)
def test_real_mixed_precision(context):
    class InFloat32(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x @ x

    mpsshim.enable("cuda")
    InFloat32.forward = staticmethod(
        torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)(InFloat32.forward)
    )
    x = mps([2.0])
    with context():
        assert torch.is_autocast_enabled() and (x @ x).dtype is torch.float16
        assert InFloat32.apply(x.half()).dtype is torch.float32
    scaler = pickle.loads(pickle.dumps(torch.cuda.amp.GradScaler()))
    assert type(scaler) is torch.cuda.amp.GradScaler and scaler.scale(x).item() == 2 * 65536


def saved_on_cuda(value):
    """A checkpoint whose storages are tagged `cuda:1`, as torch tags those of a second GPU."""
    plain, tagged = io.BytesIO(), io.BytesIO()
    torch.save(value, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tagged, "w") as target:
        for name in source.namelist():
            target.writestr(
                name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1")
            )
    return tagged.getvalue()


def test_checkpoints():
    def load(**options):
        return torch.load(io.BytesIO(saved_on_cuda(torch.ones(2))), weights_only=True, **options)

    with pytest.raises((RuntimeError, pickle.UnpicklingError), match="CUDA device"):
        load()
    mpsshim.enable("cuda")
    for where in (
        None,
        "cuda",
        torch.device("cuda:0"),
        {"cuda:1": "cuda:0"},
        lambda s, _: s.cuda(),
    ):
        assert load(map_location=where).is_mps and load(map_location=where).tolist() == [1, 1]
    assert load(map_location="cpu").is_cpu


def test_data_parallel_and_fused_optimizers():
    mpsshim.enable("cuda")
    layer = nn.Linear(2, 1)
    expected = layer(torch.ones(2))
    model = nn.DataParallel(layer, device_ids=[0])
    assert isinstance(model, nn.DataParallel) and "module.bias" in model.state_dict()
    same(nn.parallel.data_parallel(layer, torch.ones(2), range(1)), expected)
    optimizer = torch.optim.Adam([{"params": model.parameters()}], lr=0.1, fused=True)
    model(torch.ones(2)).backward()
    optimizer.step()
    same(model(torch.ones(2)), expected - 0.3)
    state = optimizer.state_dict()
    state["param_groups"][0]["capturable"] = True
    optimizer.load_state_dict(state)
    optimizer.step()
    same(model(torch.ones(2, device=model.device_ids[0])), expected - 0.6)


def test_what_cannot_work_says_why():
    from torch.utils import cpp_extension

    mpsshim.enable("cuda")
    for call, cause in (
        (lambda: torch.ones(1).cuda(1), "one GPU"),
        (lambda: nn.Linear(1, 1).to("cuda:1"), "one GPU"),
        (lambda: nn.DataParallel(nn.Linear(1, 1), [0, 1]), "one GPU"),
        (lambda: torch.cuda.CUDAGraph(), "graphs"),
        (lambda: cpp_extension.load("kernels", ["kernels.cu"]), "CUDA extension"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            call()


def test_compiled_code_may_name_cuda():
    mpsshim.enable("cuda")
    torch.compiler.reset()

    def function(x):
        return x.cuda() + torch.ones(2, device="cuda") + x.to("cuda")

    same(torch.compile(function, backend="aot_eager")(torch.ones(2)), torch.full((2,), 3.0))


@pytest.mark.slow
@pytest.mark.simulator
def test_it_is_not_needed_without_mps():
    code = "import mpsshim, torch; print(mpsshim.status()['cuda'].state, torch.ones(1).is_cuda)"
    assert run(code, MPSSHIM_CUDA=1, MPSSHIM_SIMULATE=0).stdout.split() == ["not_needed", "False"]


@pytest.mark.slow
@needs("lightning", "transformers")
def test_frameworks_are_not_fooled():
    code = """
        import lightning, torch, transformers
        print(torch.cuda.is_available(), transformers.utils.is_torch_cuda_available())
        print(type(lightning.Trainer(accelerator="gpu", logger=False).accelerator).__name__)
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9)
        model = transformers.GPT2LMHeadModel(config).cuda().eval()
        print(model.generate(torch.ones(1, 2).long().cuda(), max_new_tokens=2).device)
        print(lightning.LightningModule().cuda().device)
    """
    words = run(code, **only("cuda")).stdout.split()
    assert words == ["True", "False", "MPSAccelerator", "mps:0", "mps:0"]


def test_a_packed_sequence_is_on_cuda_when_its_data_is():
    mpsshim.enable("cuda")
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    assert packed.cuda().is_cuda and not packed.is_cuda


def pause_in_a_backward_hook(action):
    def hook(gradient):
        with mpsshim.disabled():
            action()

    leaf = mps(1.0).requires_grad_()
    leaf.register_hook(hook)
    (2 * leaf).sum().backward()
    assert leaf.grad.tolist() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_pause_switches_off_each_way_to_name_cuda(way, in_a_hook):
    def is_off():
        assert not torch.cuda.is_available() and not mps(1.0).is_cuda
        assert torch.cuda.default_generators == () and torch.Generator is generator
        with pytest.raises((AssertionError, RuntimeError, TypeError, AttributeError)):
            WAYS[way]()

    generator = torch.Generator
    mpsshim.enable()
    mpsshim.enable("cuda")
    if in_a_hook:
        pause_in_a_backward_hook(is_off)
    else:
        with mpsshim.disabled():
            is_off()
    assert torch.cuda.is_available() and WAYS[way]().is_mps


@pytest.mark.slow
def test_the_first_call_that_names_cuda_gets_every_other_patch():
    code = "import mpsshim, torch; print(torch.ones(1, dtype=torch.float64, device='cuda').dtype)"
    assert run(code, MPSSHIM_CUDA=1).stdout == "torch.float32\n"
