"""Programs that never touch MPS work under the shim as they do without it."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.fx
from helpers import clean_environment, run
from torch import nn

import mpsshim
from mpsshim.patching.proxies import Handle


@pytest.fixture(autouse=True)
def defaults(fresh_start):
    mpsshim.enable()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sum", "add", "zeros_like", "where", "linalg.vector_norm", "norm"]
)
def test_a_wrapped_function_is_itself_in_a_traced_graph(name):
    function = eval(f"torch.{name}")
    operands = {"add": 2, "where": 3}.get(name, 1)
    graph = torch.fx.symbolic_trace(lambda x: function(*[x] * operands)).graph
    assert any(node.target is function for node in graph.nodes)


def test_it_is_itself_for_a_subclass_with_the_shim_on_and_off_again():
    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(1).as_subclass(Watching)
    assert torch.mul(x, x) is torch.mul and x.sum() is torch.Tensor.sum
    mpsshim.disable()
    assert torch.mul(x, x) is torch.mul and type(torch.mul) is type(len)


def test_a_subclass_that_declines_an_operator_leaves_it_to_the_other_operand():
    class Declining(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return NotImplemented

    class Number(float):
        def __rmul__(self, other):
            return "reflected"

    assert torch.ones(1).as_subclass(Declining) * Number(2) == "reflected"


def test_a_module_can_be_passed_by_keyword():
    layer = nn.Module.double(self=nn.Linear(1, 1))
    assert nn.Module.to(self=layer, dtype=torch.half).weight.dtype is torch.half


def test_deleting_data_fails_in_torchs_way_once_exact_is_in_use():
    with mpsshim.float64("exact"):
        torch.ones(1, dtype=torch.float64, device="mps")
    with pytest.raises(RuntimeError, match="Deleting tensor data"):
        del torch.ones(1).data


@pytest.mark.slow
def test_modules_that_use_the_names_of_torchs_methods():
    class Replay(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.buffers = []

        def parameters(self):
            return [{"params": super().parameters(), "lr": 0.1}]

    assert Replay().double().weight.dtype is torch.float64
    assert Replay().double().to("mps").weight.is_mps


@pytest.mark.slow
@pytest.mark.parametrize(
    "warn",
    [
        lambda: torch.tensor(torch.ones(1)),
        lambda: torch.range(0, 1),
        lambda: torch.add(torch.ones(2), 1, out=torch.ones(3)),
        lambda: nn.Linear(1, 1).to(torch.complex64),
    ],
)
@pytest.mark.parametrize("module", [__name__, "torch", "elsewhere"])
@pytest.mark.parametrize(("others", "action"), [("error", "ignore"), ("ignore", "error")])
def test_warning_filters_match_the_same_modules(warn, module, others, action):
    def is_raised():
        with warnings.catch_warnings():
            warnings.simplefilter(others)
            warnings.filterwarnings(action, module=module)
            try:
                warn()
            except Warning:
                return True
        return False

    with_shim = is_raised()
    mpsshim.disable()
    assert with_shim == is_raised()


@pytest.mark.slow
def test_a_console_still_writes_its_own_tracebacks_and_a_deep_graph_is_freed():
    code = """
        import code, torch
        class Console(code.InteractiveConsole):
            def write(self, text): print("written")
        Console().push("1/0")
        y = torch.ones(1, requires_grad=True)
        for _ in range(100_000):
            y = y * 1
        y.backward()
        del y
        print("freed")
    """
    words = run(code, MPSSHIM=1).stdout.split()
    assert (words[0], words[-1]) == ("written", "freed")


@pytest.mark.slow
def test_an_interactive_python_gets_its_hint_at_once():
    typed = "import torch\ntorch.ones(1).cuda()\nimport os; os._exit(0)\n"
    environment = clean_environment(MPSSHIM=1)
    done = subprocess.run(
        [sys.executable, "-i"], input=typed, env=environment, capture_output=True, text=True
    )
    assert "MPSSHIM_CUDA=1" in done.stderr


@pytest.mark.slow
def test_a_wrapt_that_is_too_old_leaves_the_shim_off():
    code = "import wrapt; del wrapt.BaseObjectProxy; import torch; print(torch.ones(1).item())"
    done = run(code, MPSSHIM=1)
    assert done.stdout == "1.0\n" and "needs wrapt 2.4" in done.stderr


def test_changing_the_default_dtype_again_changes_no_wrapper():
    def functions():
        return [f for o in (torch, torch.Tensor) for f in vars(o).values() if isinstance(f, Handle)]

    torch.set_default_dtype(torch.float64)
    before = functions()
    torch.set_default_dtype(torch.float32)
    assert functions() == before and (torch.arange(2) / 2).dtype is torch.float32
    assert (torch.arange(2, device="mps") / 2).tolist() == [0, 0.5] and not mpsshim.report().events


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_cond_in_a_backward_pass(device):
    class Chosen(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, grad):
            return torch.ops.higher_order.cond(grad.sum() > 0, torch.neg, torch.sin, (grad,))

    x = torch.ones(1, device=device, requires_grad=True)
    Chosen.apply(x).backward()
    assert x.grad.item() == -1
