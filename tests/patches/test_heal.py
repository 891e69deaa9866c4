import functools
import re
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TORCH,
    command,
    counting,
    fuses_optimizers,
    has_torchscript,
    keeps_strides,
    mps,
    recorded,
    run,
    same,
    script,
)
from planted_faults import (
    FAULTS,
    ignores_offset,
    ignores_strides,
    in_backward,
    planted,
    rounds_otherwise,
    scaled,
    scaled_update,
    skips_strided_target,
    train,
    writes_and_refuses,
)

import mpsshim
from mpsshim import simulator
from mpsshim.pytorch.gradients import gradients

pytestmark = pytest.mark.simulator  # they compare many steps with the CPU's
on_cpu = functools.cache(functools.partial(train, "cpu"))


@pytest.fixture(autouse=True)
def reproductions(tmp_path, monkeypatch):
    monkeypatch.setenv("MPSSHIM_VERIFY_DIR", str(tmp_path))


def findings():
    return [event for event in recorded() if event.kind == "finding"]


def ramp(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_repaired_by_the_cheapest_remedy_which_can_be_made_permanent(
    name, monkeypatch
):
    fault, variable = FAULTS[name]
    steps = 52 if "step 50" in name else 6
    expected = on_cpu(steps)
    with planted(fault):
        with pytest.raises((AssertionError, RuntimeError), match=r"not close|nobody has seen"):
            same(train("mps", steps), expected, rtol=0, atol=2e-6)
        mpsshim.enable("heal")
        same(train("mps", steps), expected, rtol=0, atol=2e-6)
        (finding,) = findings()
        op = fault[0].partition(".")[0]
        assert (
            finding.advice.startswith(f"set {variable}={op} to") and "earlier" not in finding.what
        )
        mpsshim.disable()
        monkeypatch.setenv(variable, op)
        mpsshim.enable("missing_ops")
        same(train("mps", steps), expected, rtol=0, atol=2e-6)


@pytest.mark.slow
def test_it_trains_to_the_cpus_weights_through_all_of_them_at_once():
    with planted(*(fault for fault, _ in FAULTS.values())):
        mpsshim.enable()
        mpsshim.enable("heal")
        same(train("mps"), on_cpu(80), rtol=0, atol=2e-5)
    (advice,) = {finding.advice.partition(" to ")[0] for finding in findings()}
    assert advice.removeprefix("set") in mpsshim.report().summary()
    given = {variable: ops.split(",") for variable, ops in re.findall(r"(\w+)=(\S+)", advice)}
    for (name, _), variable in FAULTS.values():
        assert name.partition(".")[0] in given[variable] + given["MPSSHIM_CPU_OPS"]


def test_rounding_is_no_fault():
    ops = """mm gelu gelu_backward native_layer_norm native_layer_norm_backward sum.dim_IntList
    _log_softmax _log_softmax_backward_data convolution convolution_backward sigmoid tanh"""
    with planted(*((op, rounds_otherwise) for op in ops.split())):
        mpsshim.enable("heal")
        train("mps", 4)
        cancelling = torch.cat([ramp(500), -ramp(500)]).to("mps")
        assert 0 < abs(cancelling.sum(0).item()) < 1e-3
    assert recorded() == []


SLIGHT = {
    **dict.fromkeys(
        [
            "mm",
            "tanh",
            "gelu",
            "sigmoid",
            "convolution",
            "native_layer_norm",
            "native_batch_norm",
            "_log_softmax",
            "sqrt",
            "gelu_backward",
            "sigmoid_backward",
            "native_layer_norm_backward",
            "native_batch_norm_backward",
            "_log_softmax_backward_data",
            "nll_loss_backward",
        ],
        scaled(1.001),
    ),
    **dict.fromkeys(["addcdiv_", "addcmul_", "lerp_.Scalar"], scaled_update(1.001)),
}


def assert_repaired_on_the_cpu(op):
    (finding,) = findings()
    assert finding.what.startswith(f"aten::{op} disagreed") and finding.message == "repaired"
    assert finding.advice.startswith(f"set MPSSHIM_CPU_OPS={op} to")
    return Path(re.search(r"\(reproduction: (.*)\)$", finding.advice)[1])


@pytest.mark.parametrize("name", SLIGHT)
def test_a_fault_of_a_thousandth_is_told_from_the_devices_own_rounding(name):
    with simulator.noise(), planted((name, SLIGHT[name])):
        mpsshim.enable("heal")
        same(train("mps", 2), on_cpu(2), rtol=0, atol=2e-6)
        mpsshim.disable()
        path = assert_repaired_on_the_cpu(name.partition(".")[0])
        with pytest.raises(AssertionError, match="not close"):
            exec(path.read_text(), {"__file__": str(path)})
    with simulator.noise():
        exec(path.read_text(), {"__file__": str(path)})


@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("add_.Tensor", torch.optim.SGD, {}),
        ("addcdiv_", torch.optim.Adam, {}),
        pytest.param("_fused_adam_", torch.optim.Adam, {"fused": True}, marks=fuses_optimizers),
    ],
)
def test_a_slight_fault_in_an_update_that_is_far_smaller_than_the_weights(name, optimizer, options):
    weight = (ramp(4, 4) + 3).to("mps").requires_grad_()
    weight.grad = ramp(4, 4).to("mps")
    with planted((name, scaled_update(1.001))):
        mpsshim.enable("heal")
        optimizer([weight], lr=1e-6, **options).step()
    assert_repaired_on_the_cpu(name.partition(".")[0])


def test_a_slight_fault_in_backward_of_an_op_that_forward_has_often_called():
    def gradient(x):
        y = x.requires_grad_()
        for _ in range(5):
            y = y * x
        return torch.autograd.grad(y, x, x.detach())

    with planted(("mul.Tensor", scaled(1.001, in_backward))):
        mpsshim.enable("heal")
        same(gradient(ramp(4, 4).to("mps")), gradient(ramp(4, 4)))
    assert_repaired_on_the_cpu("mul")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_simulators_noise_is_no_fault(seed):
    with simulator.noise(seed):
        mpsshim.enable("heal")
        train("mps", 4)
    assert recorded() == [] and mpsshim.report().to_dict()["checked"]["calls"] > 100


def test_it_says_how_many_calls_of_how_many_kinds_it_checked():
    x = ramp(4).to("mps")
    mpsshim.enable("heal")
    for _ in range(10):
        x.exp(), x.sin(), torch.rand_like(x)
    report, words = mpsshim.report(), "heal compared 6 calls of 2 kinds with the CPU, and found"
    assert report.to_dict()["checked"] == {"calls": 6, "kinds": 2, "unjudged": 0}
    assert report.events == []
    for text in (report.summary(), repr(report), report._repr_html_()):
        assert f"{words} no fault" in text
    with planted(("cos", scaled(2))):
        x.cos()
    assert "7 calls of 3 kinds with the CPU, and found 1 fault" in mpsshim.report().summary()


@pytest.mark.slow
def test_a_clean_run_has_a_summary_with_the_checks_of_its_children():
    code = """
        import subprocess, sys
        work = "import torch; torch.ones(2, device='mps').exp()"
        exec(work)
        subprocess.run([sys.executable, "-c", work], check=True)
    """
    said = run(code, MPSSHIM=1, MPSSHIM_HEAL=1).stderr
    assert said.count("mpsshim:") == 1 and "Can I trust the numbers? Yes" in said
    assert "[checked] heal compared 4 calls of 4 kinds with the CPU, and found no fault" in said


@keeps_strides
def test_random_numbers_and_empty_tensors_are_as_without_it():
    def draw():
        torch.manual_seed(0)
        x = torch.empty(4, 5, device="mps").t().normal_()
        order = torch.randperm(5, device="mps")
        return F.dropout(x[order]), torch.rand(2, device="mps"), torch.rand(2)

    expected = draw()
    mpsshim.enable("heal")
    same(draw(), expected, rtol=0, atol=0)
    assert recorded() == []


def test_tensors_without_memory_and_rare_dtypes_pass():
    mpsshim.enable("heal")
    x = mps(1.0, -2.0).requires_grad_()
    (x.sgn() * x).sum().backward()
    assert x.grad.tolist() == [1, -1]
    assert x.detach().chalf().cfloat().tolist() == [1, -2]


def test_a_random_fill_that_writes_nothing():
    with planted(("uniform_", skips_strided_target)):
        mpsshim.enable("heal")
        for _ in range(5):
            assert torch.zeros(30, 40, device="mps").t().uniform_(1, 2).min() >= 1
    assert "unwritten" in findings()[0].what


def last_of_ties(native, x, k, *args):
    values, indices = native(x.flip(-1), k, *args)
    return values, x.size(-1) - 1 - indices


def test_another_right_answer_is_no_fault():
    with planted(("topk", last_of_ties), ("linalg_qr", lambda f, *a: tuple(-t for t in f(*a)))):
        mpsshim.enable("heal", "missing_ops")
        assert mps(1.0, 1.0, 0.0).topk(1).indices.item() == 1
        torch.linalg.qr((ramp(3, 3) + torch.eye(3)).to("mps"))
    assert findings() == []


def test_wrong_indices_beside_right_values():
    with planted(("topk", scaled(0, output=1))):
        mpsshim.enable("heal")
        assert mps(1.0, 3.0, 2.0).topk(2).indices.tolist() == [1, 2]


def test_a_kernel_that_writes_beside_its_target():
    def spills(native, target, *args):
        if not target.is_contiguous():
            target.as_strided((target.numel(),), (1,)).zero_()
        return native(target, *args)

    with planted(("fill_.Scalar", spills)):
        mpsshim.enable("heal")
        x = ramp(3, 3).to("mps")
        x[:, 0].fill_(7)
    same(x, ramp(3, 3).index_fill(1, torch.tensor(0), 7))


def test_an_in_place_op_is_applied_once_even_if_only_the_real_call_fails():
    x = mps(1.0, 2.0)

    def kernel(native, target, *args):
        is_real = target.data_ptr() == x.data_ptr()
        return writes_and_refuses(native, target, *args) if is_real else native(target, *args)

    with planted(("add_.Tensor", kernel)):
        mpsshim.enable("heal")
        assert x.add_(mps(1.0, 3.0)) is x and x.tolist() == [2, 5]


def test_only_the_faulty_pattern_is_repaired_and_its_result_keeps_its_layout():
    with planted(("exp", scaled(2, lambda x: not x.is_contiguous()))):
        mpsshim.enable("heal")
        x = ramp(3, 4).to("mps")
        for _ in range(5):
            same(x.exp(), ramp(3, 4).exp())
            same(x.t().exp().t().view(-1), ramp(12).exp())
    assert [event.count for event in recorded() if event.kind != "finding"] == [5]


def test_a_fault_that_depends_on_values_is_admitted_when_it_is_found():
    with planted(("exp", scaled(2, lambda x: bool(x.max() > 5)))):
        mpsshim.enable("heal")
        results = [mps(0.0, step / 10).exp() for step in range(70)]
    same(results[-1], torch.tensor([0.0, 6.9]).exp())
    assert "earlier calls may have been wrong" in findings()[0].what


def test_errors_that_are_not_a_kernels_pass_unchanged():
    def no_memory(native, *args):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)")

    with planted(("cos", no_memory)):
        mpsshim.enable("heal")
        for call, error, words in (
            (lambda: mps(1.0).cos(), RuntimeError, "out of memory"),
            (lambda: mps(1.0, 2.0) + mps(1.0, 2.0, 3.0), RuntimeError, "must match"),
            (lambda: mps(1.0, 2.0) + torch.ones(2), RuntimeError, "same device"),
            (lambda: mps(1.0).double(), TypeError, "float64"),
        ):
            with pytest.raises(error, match=words):
                call()
    assert recorded() == []


def test_strict_forbids_the_cpu_remedy(monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    with planted(("exp", scaled(2))), pytest.raises(mpsshim.StrictError, match="aten::exp"):
        mpsshim.enable("heal")
        mps(1.0).exp()


def test_in_threads_without_autograd_and_beside_verify():
    results = []

    def work():
        with torch.inference_mode():
            results.append(F.layer_norm(ramp(2, 4).to("mps").exp(), [4]))

    with planted(("exp", scaled(-1))):
        mpsshim.enable("heal", "verify")
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    same(results[0], F.layer_norm(ramp(2, 4).exp(), [4]))
    assert {event.patch for event in recorded()} == {"heal"}


def test_a_long_run_of_many_sizes_is_seldom_checked():
    mpsshim.enable("heal")
    x = ramp(2000).to("mps")
    with counting() as used:
        for size in range(1025, 2000):
            x[:size].sin()
    assert 0 < used["transfers"] < 150


@pytest.mark.parametrize("name", ["Adam's second moment", "an offset", "BatchNorm's backward"])
def test_the_reproduction_fails_with_the_fault_and_passes_without(name, tmp_path):
    with planted(FAULTS[name][0]):
        mpsshim.enable("heal")
        train("mps", 2)
        mpsshim.disable()
        (path,) = tmp_path.glob("*.py")
        source = path.read_text()
        assert str(path) in findings()[0].advice and "import mpsshim" not in source
        with pytest.raises(AssertionError, match="not close"):
            exec(source, {"__file__": str(path)})
    exec(source, {"__file__": str(path)})


def on_mps_only(kernel):
    return lambda native, x, *a, **k: kernel(native, x, *a, **k) if x.is_mps else native(x, *a, **k)


def reads_source_densely(native, target, source, *args):
    return on_mps_only(ignores_strides)(lambda s: native(target, s, *args), source)


def layer_norm_gradients(x):
    weight, bias = (x[0].clone().requires_grad_() for _ in range(2))
    return torch.autograd.grad(F.layer_norm(x, [4], weight, bias).exp().sum(), [weight, bias])


def late(step):
    return lambda x: [step(x, i) for i in range(10)]


def in_inference_mode(x):
    with torch.inference_mode():
        return x.t().reshape(-1), x.t().contiguous()


# For each: the faults, and a program of one 4 by 4 tensor.
ELUSIVE = {
    "a factor that is 1 at first": (
        [("mul_.Tensor", skips_strided_target)],
        late(lambda x, i: x.clone().t().mul_(x.new_tensor(1 if i < 5 else 0.5))),
    ),
    "clipping that begins late": (
        [("clamp_", skips_strided_target)],
        late(lambda x, i: (x * (i + 1)).t().clamp_(-12, 12)),
    ),
    "a mask that is empty at first": (
        [("masked_fill_.Scalar", skips_strided_target)],
        late(lambda x, i: x.clone().t().masked_fill_(x > 6 - i, 7)),
    ),
    "a size within a class": (
        [("tanh", scaled(0.5, lambda x: len(x) > 90))],
        late(lambda x, i: x.flatten().repeat(8)[: 68 + 4 * i].tanh()),
    ),
    "a large offset": (
        [("tanh", scaled(0.5, lambda x: x.storage_offset() >= 64))],
        late(lambda x, i: x.flatten().repeat(8)[8 * i :][:8].tanh()),
    ),
    "a mask as the result": ([("gt.Scalar", scaled(False))], lambda x: x > 0),
    "a number as the result": (
        [("_local_scalar_dense", ignores_offset)],
        lambda x: torch.tensor(x[1, 1].item()),
    ),
    "downloads": (
        [("_to_copy", on_mps_only(ignores_strides))],
        lambda x: (x.t() @ x, x.t().cpu(), x.t().half().t().view(-1)),
    ),
    "the source of every copy": (
        [("copy_", reads_source_densely)],
        lambda x: (x.t() @ x, x.t().contiguous()),
    ),
    "the copy that a remedy needs": (
        [("copy_", on_mps_only(skips_strided_target)), ("add_.Tensor", skips_strided_target)],
        lambda x: x.clone().t().add_(x),
    ),
    "a copy inside reshape": ([("clone", ignores_strides)], in_inference_mode),
    "a missing gradient": (
        [("native_layer_norm_backward", lambda native, *a: (*native(*a)[:2], None))],
        layer_norm_gradients,
    ),
    "a gradient's shape": (
        [("native_layer_norm_backward", lambda native, *a: (*native(*a)[:2], a[1][0, 1:]))],
        layer_norm_gradients,
    ),
}


@pytest.mark.parametrize("name", ELUSIVE)
def test_a_fault_that_the_first_calls_or_the_checks_own_copies_would_hide(name):
    faults, program = ELUSIVE[name]
    with planted(*faults):
        mpsshim.enable("heal")
        results = program(ramp(4, 4).to("mps"))
        mpsshim.disable()
    same(results, program(ramp(4, 4)))
    assert findings()
    assert not any(re.search("stays wrong|earlier calls|aten::mm", e.what) for e in findings())


@keeps_strides
def test_draws_from_the_wrong_distribution_and_their_reproduction(tmp_path):
    with planted(("normal_", scaled(0, lambda x, *rest: not x.is_contiguous()))):
        mpsshim.enable("heal")
        assert 0.8 < torch.empty(30, 30, device="mps").t().normal_().std() < 1.2
        mpsshim.disable()
        (path,) = tmp_path.glob("*.py")
        with pytest.raises(AssertionError, match="distributions differ"):
            exec(path.read_text(), {"__file__": str(path)})
    exec(path.read_text(), {"__file__": str(path)})


def test_overlapping_operands_stay_an_error():
    mpsshim.enable("heal")
    x = ramp(9).to("mps")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    assert findings() == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@has_torchscript
def test_a_traced_function_with_a_constant():
    mpsshim.enable("heal")
    assert torch.jit.trace(lambda x: x * 2, mps(1.0))(mps(3.0)).item() == 6


@pytest.mark.parametrize("variable", ["MPSSHIM_CPU_OPS", "MPSSHIM_CONTIGUOUS_OPS"])
def test_the_variables_hold_for_a_kernel_that_is_registered_later(variable, monkeypatch):
    monkeypatch.setenv(variable, "tanh")
    mpsshim.enable("missing_ops")
    x = ramp(2, 3).to("mps").t()
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("tanh", lambda t: (t.cpu().tanh() * t.is_contiguous()).to("mps"), "MPS")
        same(x.tanh(), ramp(2, 3).t().tanh())
        mpsshim.disable()
        assert not x.tanh().any()


@pytest.mark.slow
def test_the_command_and_its_summary(tmp_path):
    code = """
        import torch
        x = torch.linspace(1, 2, 6).view(2, 3)
        print(torch.allclose(x.to("mps").t().lgamma().cpu(), x.t().lgamma()))
    """
    code = f"import mpsshim_simulator as s\nwith s.fault('gamma_strides'):{code}"
    path = script(tmp_path / "model.py", code)
    words = ("-m", "mpsshim", "run", "--heal", "--disable", "kernel_bugs", path)
    done = command(*words, MPSSHIM_VERIFY_DIR=tmp_path)
    assert done.stdout.strip() == "True" and "model.py:5" in done.stderr
    assert "Set MPSSHIM_CONTIGUOUS_OPS=lgamma to" in done.stderr and "[repaired]" in done.stderr
    assert re.search(r"reproduction: \S+repro_lgamma\S+py", done.stderr)


@keeps_strides
def test_a_pause_lets_a_fault_through_also_inside_a_backward_hook():
    x = ramp(2, 3) + 3
    strided, expected, paused = x.to("mps").t(), x.t().digamma(), []

    def compute_in_a_pause(gradient=None):
        with mpsshim.disabled():
            paused.append(strided.digamma().cpu())

    with simulator.fault("gamma_strides"):
        mpsshim.enable("heal")
        leaf = mps(3.0).requires_grad_()
        leaf.register_hook(compute_in_a_pause)
        compute_in_a_pause()
        (2 * leaf).sum().backward()
        assert leaf.grad.tolist() == [2] and not findings()
        assert [torch.allclose(result, expected) for result in paused] == [False, False]
        same(strided.digamma(), expected)


@pytest.mark.skipif(TORCH < 5, reason="the CPU's attention has no grouped heads")
@pytest.mark.parametrize("wrong", [None, "forward", "backward"])
def test_the_attention_op_of_torch_2_16_is_checked(wrong):
    """The simulator lacks these kernels, so the test supplies them."""
    aten, name = torch.ops.aten, "_scaled_dot_product_efficient_attention"

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)

    def forward(q, k, v, *rest, **named):
        output = attend(q.cpu(), k.cpu(), v.cpu()).to("mps") * (1.1 if wrong == "forward" else 1)
        return output, q.new_zeros(q.shape[:-1]), torch.tensor(0), torch.tensor(0)

    def backward(grad, *rest, **named):
        found = gradients(attend, [t.cpu() for t in rest[:3]], grad.cpu())
        return *(g.to("mps") * (1.1 if wrong == "backward" else 1) for g in found), None

    def results(function, device):
        leaves = [(ramp(1, 2, 5, 4) * n).sin().to(device).requires_grad_() for n in (1, 2, 3)]
        output = function(*leaves)
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, forward, "MPS")
        library.impl(f"{name}_backward", backward, "MPS")
        mpsshim.enable("heal")
        got = results(
            lambda *qkv: getattr(aten, name)(*qkv, None, True, 0.0, True, scale=0.3)[0], "mps"
        )
        mpsshim.disable()
    same(got, results(attend, "cpu"))
    assert bool(findings()) == bool(wrong)
