import re
import threading
import warnings

import pytest
import torch
from helpers import TORCH, command, counting, keeps_strides, mps, recorded, same, script

import mpsshim
from mpsshim import simulator

NAN, INF = float("nan"), float("inf")
GAMMA = """
    import torch
    one = torch.ones((), device="mps")
    prior = torch.distributions.Gamma(3 * one, one).expand([2, 3])
    print(round(prior.log_prob(torch.full((2, 3), 2.0, device="mps")).mean().item(), 3))
"""


@pytest.mark.simulator
@pytest.mark.skipif(TORCH >= 12, reason="lgamma was fixed in torch 2.12")
def test_it_names_lgamma_and_its_setting_mends_the_run(tmp_path):
    path = script(tmp_path / "model.py", GAMMA)
    settings = {"MPSSHIM": 1, "MPSSHIM_KERNEL_BUGS": "off", "MPSSHIM_VERIFY": 1}
    broken = command(path, **settings)
    first = broken.stderr.splitlines()[0]
    assert all(part in first for part in ("aten::lgamma", "model.py:4", "strides (0, 0)"))
    assert broken.stdout.strip() != "-1.307"
    mended = command(path, **settings, MPSSHIM_CPU_OPS=re.search(r"CPU_OPS=(\S+)", first)[1])
    assert mended.stdout.strip() == "-1.307" and "disagrees" not in mended.stderr


@pytest.mark.simulator
def test_a_wrong_kernel_in_backward():
    leaf = torch.linspace(1, 2, 6).view(2, 3).to("mps").requires_grad_()
    loss = leaf.t().lgamma().sum()
    mpsshim.enable("verify")
    with simulator.fault("gamma_strides"):
        loss.backward()
    (event,) = recorded()
    assert "aten::digamma disagrees" in event.what and event.user_site.startswith(__file__)
    assert "MPSSHIM_CPU_OPS=digamma" in event.advice


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("columns", [3, 30_000])
@keeps_strides
def test_the_reproduction_stands_alone(columns, tmp_path, monkeypatch):
    monkeypatch.setenv("MPSSHIM_VERIFY_DIR", str(tmp_path))
    mpsshim.enable("verify")
    with simulator.fault("activation_strides"):
        torch.nn.functional.softplus(torch.rand(2, columns, device="mps").t())
    (path,) = tmp_path.glob("*.py")
    assert "import mpsshim" not in path.read_text() and str(path) in recorded()[0].advice
    assert "not close" in command(path, status=1, MPSSHIM_SIMULATE_MACOS=14).stderr
    command(path)


@pytest.mark.parametrize(
    ("compute", "verdict"),
    [
        (lambda: mps(-1.0).log(), "the program's own maths"),
        (lambda: mps(-1.0).log_(), "log_ turned finite .* the program's own maths"),
        (lambda: torch.log(mps(-1.0), out=mps(NAN)), "the program's own maths"),
        (lambda: torch.softmax(mps(-INF, -INF), 0), "softmax turned infinite inputs"),
        (lambda: torch.dot(mps(1e30, 1e30), mps(1e30, -1e30)), "lost precision"),
    ],
)
def test_the_first_nan_is_explained(compute, verdict):
    mpsshim.enable("verify")
    (compute() + 1).sqrt()
    mps(-1.0).sqrt()
    (event,) = recorded()
    assert "into NaN" in event.what and re.search(verdict, event.what)
    assert event.advice.startswith("keep float64 with MPSSHIM_FLOAT64=exact") == ("lost" in verdict)


def test_a_late_nan_that_the_program_reads_is_found():
    mpsshim.enable("verify")
    for step in range(20):
        mps(10.0 - step).sqrt().item()
    assert "aten::sqrt" in recorded()[0].what


def fit(loss_of, optimizer=torch.optim.SGD, **options):
    """Train for 50 steps, none of which reads a value. Returns the findings."""
    mpsshim.enable("verify")
    model = torch.nn.Linear(1, 1).to("mps")
    optimizer = optimizer(model.parameters(), lr=1e-3, **options)
    for step in range(50):
        optimizer.zero_grad()
        loss_of(model(mps(1.0)), step).sum().backward()
        optimizer.step()
    assert model.weight.isnan().all()
    return [event.what for event in recorded()]


@pytest.mark.parametrize(
    ("loss_of", "source"),
    [
        (lambda y, step: y * mps(40.0 - step).sqrt(), "aten::sqrt turned finite"),
        (lambda y, step: (y * 0 + (step != 41)).sqrt(), "aten::mul turned infinite"),
        (lambda y, step: y * (e := mps(100.0 * (step == 41)).exp()) / e, "aten::div turned inf"),
        (lambda y, step: y * torch.tensor([40.0 - step]).sqrt().to("mps"), "aten::sqrt"),
        (
            lambda y, step: y * torch.tensor([NAN if step == 41 else 1.0]).to("mps"),
            "parameter holds NaN.*test_verify",
        ),
        (lambda y, step: y * (NAN if step == 41 else 1.0), "parameter holds NaN.*aten::mul"),
    ],
    ids=["forward", "backward", "overflow", "on the CPU", "in the data", "as a number"],
)
def test_a_nan_that_poisons_training_is_found_at_any_step(loss_of, source):
    assert re.search(source, fit(loss_of)[0])


@pytest.mark.parametrize("foreach", [False, True])
def test_a_nan_made_by_the_optimizer(foreach):
    # With no momentum and no epsilon, a zero gradient gives 0 / 0.
    options = {"betas": (0.0, 0.0), "eps": 0, "foreach": foreach}
    (found,) = fit(lambda y, step: y * (step != 41), torch.optim.Adam, **options)
    assert "addcdiv_ turned finite" in found


def test_a_nan_in_the_backward_of_exact_float64():
    mpsshim.enable()
    mpsshim.enable("verify")
    with mpsshim.float64("exact"):
        x = torch.zeros(1, dtype=torch.float64, device="mps", requires_grad=True)
        (x * 0).sqrt().sum().backward()
    (event,) = (event for event in recorded() if event.patch == "verify")
    assert x.grad.dtype == torch.float64 and "aten::mul turned infinite" in event.what


def test_a_harmless_nan_does_not_hide_a_later_one():
    def loss_of(y, step):
        return y * mps(-1.0).log().nan_to_num(1.0) * mps(40.0 - step).sqrt()

    assert [what.split()[0] for what in fit(loss_of)] == ["aten::log", "aten::sqrt"]


def test_missing_values_and_a_scalers_overflows_are_no_findings():
    mpsshim.enable("verify", "grad_scaler")
    weight = mps(1.0, 1.0).requires_grad_()
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("mps", 2.0**18)
    for _ in range(6):
        optimizer.zero_grad()
        data = torch.tensor([NAN, 1.0]).to("mps").nan_to_num().half()
        scaler.scale((weight.half() * data).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16 and weight[1] < 1
    assert [event for event in recorded() if event.kind == "finding"] == []


def train(steps):
    torch.manual_seed(0)
    layers = (torch.nn.Conv2d(1, 2, 2), torch.nn.BatchNorm2d(2), torch.nn.MaxPool2d(2))
    model = torch.nn.Sequential(*layers, torch.nn.Dropout(), torch.nn.Linear(2, 1)).to("mps")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.randn(4, 1, 5, 5, device="mps")).square().mean().backward()
        optimizer.step()
    return model.state_dict(), torch.rand(1), torch.rand(1, device="mps")


@pytest.mark.simulator  # a Mac need not repeat a result bit for bit
def test_results_and_random_streams_are_unchanged():
    expected = train(70)
    mpsshim.enable("verify")
    same(train(70), expected, rtol=0, atol=0)
    assert recorded() == []


@pytest.mark.simulator
def test_a_long_run_is_seldom_copied_to_the_cpu():
    mpsshim.enable("verify")
    x = mps(1.0)
    with counting() as used:
        for _ in range(1000):
            x.sin()
    assert 0 < used["transfers"] <= 20


@pytest.mark.simulator  # a Mac can crash when threads share its GPU
def test_the_warning_filters_are_never_touched():
    mpsshim.enable("verify")
    filters, before = warnings.filters, list(warnings.filters)

    def work(number):
        for size in range(1, 50):
            torch.ones(size, number + 1, device="mps").sin()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert warnings.filters is filters
        threads[-1].join(0.001)
    assert warnings.filters == before


def test_an_ops_warning_is_given_once():
    def count():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.add(mps(1.0), 1, out=mps(1.0, 2.0))
        return len(seen)

    expected = count()
    mpsshim.enable("verify")
    assert count() == expected == 1


def test_cond_runs_and_its_branches_are_watched():
    mpsshim.enable("verify")
    x, enclosed = mps(4.0, 9.0).requires_grad_(), mps(1.0).requires_grad_()
    y = torch.cond(x.sum() < 0, lambda t: t.sin() * enclosed, lambda t: t.sqrt() * enclosed, (x,))
    y.sum().backward()
    same((y, x.grad), (torch.tensor([2.0, 3.0]), torch.tensor([1 / 4, 1 / 6])))
    assert enclosed.grad.item() == 5 and recorded() == []
    torch.cond(x.sum() < 0, lambda t: t.sin(), lambda t: t.sqrt(), (-x,))
    assert "aten::sqrt turned" in recorded()[0].what


@pytest.mark.skipif(TORCH < 13, reason="older releases run such a function uncompiled")
def test_compiled_code_still_compiles():
    mpsshim.enable("verify")
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        lambda x: x.sqrt(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert compiled(mps(4.0)).item() == 2 and compiled(mps(-1.0)).isnan()
    assert len(graphs) == 1 and "aten::sqrt turned" in recorded()[0].what


def test_it_follows_new_threads_and_stops_when_disabled():
    mpsshim.enable("verify")
    thread = threading.Thread(target=lambda: mps(-1.0).sqrt())
    thread.start()
    thread.join()
    mpsshim.disable("verify")
    assert len(recorded()) == 1 and torch._C._len_torch_dispatch_stack() == 0


def test_a_pause_checks_nothing_also_inside_a_backward_hook():
    def make_nan(x):
        with mpsshim.disabled():
            (-x).sqrt()

    mpsshim.enable("verify")
    leaf = mps(3.0).requires_grad_()
    leaf.register_hook(make_nan)
    make_nan(mps(3.0))
    (2 * leaf).sum().backward()
    assert leaf.grad.tolist() == [2] and not recorded()
    mps(-3.0).sqrt()
    assert [event.kind for event in recorded()] == ["finding"]


def test_a_thread_that_starts_in_a_pause_is_checked_after_it():
    mpsshim.enable("verify")
    is_running, is_over = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (is_running.set(), is_over.wait(), mps(-3.0).sqrt()))
    with mpsshim.disabled():
        thread.start()
        is_running.wait()
    is_over.set()
    thread.join()
    assert [event.kind for event in recorded()] == ["finding"]


@pytest.mark.slow
def test_cond_works_in_a_pause():
    mpsshim.enable("verify")
    x = torch.tensor([-1.0])
    with mpsshim.disabled():
        assert torch.cond(x.sum() < 0, torch.sqrt, torch.exp, (x,)).isnan()
    assert not recorded()
