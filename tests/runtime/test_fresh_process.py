"""What a call does must not depend on what the process did before it.

Facts stay true, so each program here runs in a process of its own, forked from one that has only
imported the shim and torch.
"""

import json
import textwrap

import pytest
from helpers import ROOT, TORCH, run

pytestmark = [pytest.mark.slow, pytest.mark.simulator, pytest.mark.xdist_group("fresh processes")]

SERVER = """
    import functools, io, json, os, sys, threading, traceback, types, warnings
    import mpsshim, torch, mpsshim_simulator as simulator
    import torch.nn.functional as F
    from torch import nn
    F64 = torch.float64
    torch.optim.SGD([torch.ones(1)])  # it imports much

    def calls_in_the_shim(work):
        package, seen = os.path.dirname(mpsshim.__file__) + os.sep, []
        def note(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(package):
                seen.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}")
        sys.setprofile(note), work(), sys.setprofile(None)
        return seen

    def child_is_refused():
        if (child := os.fork()) == 0:
            try:
                torch.ones(1, device="mps").add(1)
            except RuntimeError as error:
                os._exit("forked" in str(error))
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1

    def saved(write, value):
        write(value, file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    for name, program in json.load(open(os.environ["PROGRAMS"])).items():
        if os.fork():
            os.wait()
            continue
        module = sys.modules["program"] = types.ModuleType("program")
        vars(module).update(globals(), __name__="program")
        try:
            exec(program, vars(module))
            outcome = {"result": vars(module).get("result")}
        except BaseException:
            outcome = {"error": traceback.format_exc()}
        print(json.dumps({name: outcome}), flush=True)
        os._exit(0)
"""

WAYS_ONTO_THE_DEVICE = {
    "factory": "torch.ones(1, device='mps')",
    "to": "torch.ones(1).to(torch.device('mps', 0))",
    "like": "torch.ones(1).new_zeros(1, device='mps')",
    "narrowing": "torch.ones(1, dtype=F64).to('mps')",
    "module": "nn.Linear(1, 1).double().to('mps')",
    "default device": "with torch.device('mps'): torch.ones(1, dtype=F64)",
    "op": "torch.ops.aten.ones([1], device='mps')",
    "load": "torch.load(saved(torch.save, torch.ones(1)), 'mps', weights_only=True)",
    "jit.load": "torch.jit.load(saved(torch.jit.save, torch.jit.script(nn.Linear(1, 1))), 'mps')",
    "cast": "with mpsshim.float64('exact'): torch.ones(1, dtype=F64, device='mps').float()",
    "DLPack": "torch.from_dlpack(torch.to_dlpack(torch._C.TensorBase.to(torch.ones(1), 'mps')))",
    "native": "torch._C.TensorBase.to(torch.ones(1), 'mps')",
    "positional op": "torch.ops.aten.to(torch.ones(1), torch.device('mps'), torch.float32)",
    "traced": "torch.jit.trace(lambda x: (x / 255).to('mps'), torch.ones(2))",
    "query": "torch.mps.driver_allocated_memory()",
    "inside disabled": "with mpsshim.disabled(): torch.ones(1, device='mps')",
    "while off": "mpsshim.disable(); x = torch.ones(1, device='mps'); mpsshim.enable()",
}
TRIGGERS = {
    "nothing": "",
    "first tensor": "torch.ones(1, device='mps')",
    "narrowing": "torch.ones(1, dtype=F64).to('mps')",
    "exact": "with mpsshim.float64('exact'): kept = torch.ones(1, dtype=F64, device='mps')",
    "sparse": "kept = torch.eye(2).to_sparse_csr().to('mps')",
    "default dtype": "torch.set_default_dtype(F64); torch.set_default_dtype(torch.float32)",
    "thread": "torch.ones(1, device='mps'); threading.Thread(target=int).start()",
    "scalar": "(torch.ones((), device='mps') * torch.ones((), dtype=F64).requires_grad_()).backward()",
    "forward mode": "torch.func.jvp(torch.sin, *[(torch.ones(1, device='mps'),)] * 2)",
    "create_graph": "x = torch.ones((), device='mps').requires_grad_()\n"
    "torch.autograd.grad(x.sin(), x, create_graph=True)",
    "TorchScript": "torch.jit.script(nn.Linear(1, 1)).to('mps')(torch.ones(1, device='mps'))",
    "disabled": "with mpsshim.disabled(): pass",
    "off and on": "mpsshim.disable(); mpsshim.enable()",
}
TRIGGERS["all"] = "\n".join(TRIGGERS.values())
# Each is the first call of its process once, and follows every trigger once.
CALLS = {
    "narrowed": "torch.tensor([0.1], dtype=F64).to('mps')",
    "factory": "torch.linspace(0, 1, 3, dtype=F64, device='mps')",
    "generator": "torch.rand(2, device='mps', generator=torch.Generator().manual_seed(0))",
    "missing op": "torch.tril_indices(2, 2, device='mps').float().add(0.5).div(2).erfinv()",
    "fault": "torch.lgamma(torch.linspace(1, 3, 6).view(2, 3).to('mps').t())",
    "stored functions": "stored[0](stored[1](torch.ones(2), 'mps'), 0, dtype=F64)",
    "tiny number": "torch.ones(1, device='mps') + 1e-50",
    "integers": "torch.ones(2, device='mps') * torch.tensor([2**30, 2**30 + 1], device='mps')",
    "scalar": "torch.ones((), device='mps') * torch.tensor(2.5, dtype=F64)",
    "exact": "mpsshim.float64('exact')(torch.vmap(lambda t: t.to('mps').sin()))(torch.ones(2).double())",
    "str subclass": "torch.ones(1, dtype=F64, device=type('Name', (str,), {})('mps'))",
    "stored operator": "stored[2](torch.ones((), device='mps'), torch.tensor(2.5, dtype=F64))",
    "parameter": "nn.Parameter(mpsshim.float64('exact')(torch.ones)(1, dtype=F64, device='mps'))",
    "mistake": "torch.ones(2, device='mps') + torch.ones(3, device='mps')",
}
OUTCOMES = """
    os.environ["MPSSHIM_STRICT"] = "precision"
    stored, result = [torch.cumsum, torch.Tensor.to, torch.Tensor.__mul__], {{}}
    exec({trigger!r})
    for name, call in {calls!r}.items():
        try:
            made = eval(call)
            result[name] = [type(made).__name__, str(made.dtype), made.device.type, made.tolist()]
        except Exception as error:
            result[name] = type(error).__name__
"""
SCALARS = {
    "factory": "leaf = s = torch.tensor(2.5, dtype=F64, requires_grad=True)",
    "requires_grad_": "leaf = s = torch.tensor(2.5, dtype=F64).requires_grad_()",
    "parameter": "leaf = s = nn.Parameter(torch.tensor(2.5, dtype=F64))",
    "element": "leaf = nn.Parameter(torch.tensor([2.5], dtype=F64)); s = leaf[0]",
    "cast": "leaf = torch.tensor(2.5, requires_grad=True); s = leaf.double()",
    "to": "leaf = torch.tensor(2.5, requires_grad=True); s = leaf.to(F64)",
    "sum": "leaf = torch.tensor([2.5], requires_grad=True); s = leaf.sum(dtype=F64)",
    "attribute": "leaf = s = torch.tensor(2.5, dtype=F64); s.requires_grad = True",
    "download": "leaf = torch.ones((), device='mps').requires_grad_()\n"
    "s = torch.stack([leaf.cpu(), torch.ones((), dtype=F64)])[0]",
    "module": "leaf = nn.PReLU(init=2.5).double().weight; s = leaf[0]",
}
USES = {"product": "x * s", "in place": "x.mul_(s)", "op": "torch.ops.aten.mul(x, s)"}
ONES = "x = torch.ones(3, device='mps')"
# The most Python calls that a step of the benchmark may make inside the shim.
BUDGETS = [3, 20, 38, 60, 71]

PROGRAMS = {
    **{
        f"way: {k}": f"{v}\nresult = simulator.device_was_created(), child_is_refused()"
        for k, v in WAYS_ONTO_THE_DEVICE.items()
    },
    **{f"after: {k}": OUTCOMES.format(trigger=v, calls=CALLS) for k, v in TRIGGERS.items()},
    **{f"first: {k}": OUTCOMES.format(trigger="", calls={k: v}) for k, v in CALLS.items()},
    **{
        f"scalar: {origin}, {use}, {order}": "\n".join(
            (*(ONES, SCALARS[origin])[::order], f"({USES[use]}).sum().backward()")
        )
        + "\nresult = leaf.grad.item()"
        for origin in SCALARS
        for use in USES
        for order in (1, -1)
    },
    "only hosted": """
        with mpsshim.float64("exact"):
            torch.ones(2, dtype=F64, device="mps").sum().item()
        result = simulator.device_was_created(), child_is_refused()
    """,
    "cpu program": """
        model = torch.jit.script(nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        x = torch.eye(2, dtype=F64)
        def work():
            F.linear(x / 2 + x, x).softmax(0).double().clamp(min=0).copy_(x).sum()
            torch.cholesky_inverse(x)
        result = simulator.device_was_created(), calls_in_the_shim(work)
    """,
    "imported name": """
        from torch import sqrt, exp2 as power
        torch.set_default_dtype(F64)
        result = sqrt(torch.tensor([4, 9], device="mps")).tolist(), power(torch.tensor(1).to("mps")).item()
    """,
    "no wait": """
        x, counts = torch.ones(2, device="mps"), torch.arange(2, device="mps")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            (x - 1).clamp(min=1e-300)
        torch.ones(1, dtype=F64).to("mps")
        before = simulator.counts()["waits"]
        x * counts, torch.cat([x, counts]), counts.to(x), counts.type_as(x), x.copy_(counts)
        result = simulator.counts()["waits"] - before
    """,
    "backward": """
        model = nn.Linear(2, 2).double().to("mps")
        loss = (0.5 * model(torch.ones(2, device="mps"))).sum()
        result = [call for call in calls_in_the_shim(loss.backward) if "cast" in call]
    """,
    "steps": f"""
        sys.path.append({str(ROOT / "benchmarks")!r})
        import launch_bound
        launch_bound.start_a_thread()
        result = [calls_in_the_shim(launch_bound.prepared(case)) for case in launch_bound.CASES]
    """,
}


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    file = tmp_path_factory.mktemp("fresh") / "programs.json"
    file.write_text(json.dumps({name: textwrap.dedent(code) for name, code in PROGRAMS.items()}))
    lines = run(SERVER, PROGRAMS=file, MPSSHIM_LOG="quiet").stdout.splitlines()
    outcomes = {name: outcome for line in lines for name, outcome in json.loads(line).items()}

    def result(name):
        assert "error" not in outcomes[name], outcomes[name]["error"]
        return outcomes[name]["result"]

    return result


@pytest.mark.parametrize("way", WAYS_ONTO_THE_DEVICE)
def test_the_fork_guard_sees_every_way_onto_the_device(result_of, way):
    if way == "DLPack" and TORCH < 5:
        pytest.skip("this torch cannot export an MPS tensor")
    assert result_of(f"way: {way}") == [True, True]


def test_a_hosted_tensor_leaves_the_device_to_a_child(result_of):
    assert result_of("only hosted") == [False, False]


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_the_same_calls_give_the_same_results_after_each_trigger(result_of, trigger):
    first = {name: result_of(f"first: {name}")[name] for name in CALLS}
    assert [name for name, outcome in first.items() if isinstance(outcome, str)] == ["mistake"]
    assert result_of(f"after: {trigger}") == first


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("scalar: ")])
def test_a_float64_scalar_gets_its_gradient_wherever_it_came_from(result_of, name):
    assert result_of(name) == 3


def test_a_cpu_program_enters_no_wrapper_and_creates_no_device(result_of):
    device_was_created, calls = result_of("cpu program")
    assert calls == []
    assert not device_was_created or TORCH < 6  # the backward of older releases creates it


def test_a_late_wrapper_reaches_imported_names(result_of):
    assert result_of("imported name") == [[2, 3], 2]


def test_float32_code_does_not_wait_after_an_unrelated_narrowing(result_of):
    assert result_of("no wait") == 0


def test_backward_enters_no_kernel_without_a_float64_scalar(result_of):
    assert result_of("backward") == []


@pytest.mark.skipif(TORCH != 13, reason="the budgets are those of the benchmark's torch")
@pytest.mark.parametrize("case", range(len(BUDGETS)))
def test_a_training_step_makes_no_more_calls_in_the_shim(result_of, case):
    calls = result_of("steps")[case]
    assert 0 < len(calls) <= BUDGETS[case], calls
