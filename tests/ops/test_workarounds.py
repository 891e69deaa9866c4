"""A row is checked as it is made, and the rows of every patch share one wrapper on a function."""

import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import REFUSED, mps, run, same

import mpsshim
from mpsshim.ops import workarounds
from mpsshim.ops.workarounds import Workaround
from mpsshim.patching.edits import Edits


@pytest.fixture
def plant():
    edits = Edits("kernel_bugs")

    def install(**fields):
        workarounds.install(edits, [Workaround("planted", "a fault", "", **fields)])
        return edits

    yield install
    edits.undo()


@pytest.mark.parametrize(
    "fields",
    [
        {"when": bool},
        {"functions": "sin", "remedy": bool},
        {"functions": "sin"},
        {"ops": "sin", "precheck": bool},
        {"ops": "sin", "hook": bool},
        {"ops": "sin", "retried": True, "when": bool},
        {"functions": "Tensor.to", "hook": bool, "remedy": bool},
    ],
    ids=" ".join,
)
def test_a_row_with_a_part_that_could_never_act_is_refused(fields):
    with pytest.raises(ValueError, match="the row planted"):
        Workaround("planted", "a fault", "", **fields)


def test_a_row_whose_ops_do_not_exist_is_reported(plant):
    assert plant(ops="lgama").lost_parts() == ["a fault (this torch has no op lgama)"]


def test_a_function_without_a_precheck_has_named_arguments(plant):
    plant(functions="sin", when=lambda call: call.named["self"].dim() == 1, remedy=lambda call: 7)
    assert torch.sin(mps(1.0)) == 7 and torch.sin(mps(0.0)[0]) == 0


def test_a_mistake_in_a_precheck_is_raised_and_one_in_the_call_gets_torchs_error(plant):
    plant(functions="sin", precheck=lambda input: input.ndims > 1)
    with pytest.raises(AttributeError, match="ndims"):
        torch.sin(mps(1.0))
    for arguments in ([None], [mps(1.0)] * 2):
        with pytest.raises(TypeError, match=r"^sin\(\)") as raised:
            torch.sin(*arguments)
        assert raised.value.__context__ is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_valid_calls_that_a_precheck_cannot_read_still_work():
    mpsshim.enable("kernel_bugs")
    x = torch.ones(2, 2)
    same(torch.matmul(x1=x.to("mps"), x2=x.to("mps")), x @ x)
    assert F.linear(torch.nested.nested_tensor([x, x[:1]]), x)[1].tolist() == [[2, 2]]


@pytest.mark.parametrize("kept", ["kernel_limits", "kernel_bugs"])
def test_two_patches_share_one_wrapper_and_either_can_leave(kept):
    x, entered = torch.ones(2, 2, device="mps"), []
    mpsshim.enable("kernel_limits", "kernel_bugs")
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    F.linear(x, x)
    sys.setprofile(None)
    assert [code.co_name for code in entered if "mpsshim/ops/" in code.co_filename].count(
        "call"
    ) == 1
    mpsshim.disable(*{"kernel_limits", "kernel_bugs"} - {kept})
    if kept == "kernel_limits":
        assert F.linear(x.long(), x.long()).tolist() == [[2, 2]] * 2
    else:
        with pytest.raises(REFUSED):
            F.linear(x.long(), x.long())


@pytest.mark.slow
def test_a_program_on_the_cpu_enters_no_workaround():
    code = """
        import sys, mpsshim, torch
        x, files = torch.eye(2, requires_grad=True), set()
        graph = torch.fx.symbolic_trace(torch.nn.Linear(2, 2))
        sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
        y = graph(x.cholesky_inverse() @ x).pow(2).sum()
        torch.autograd.grad(y, x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            library = torch.library.Library("a_package", "DEF")
            library.define("f(Tensor x) -> Tensor")
            torch.ops.a_package.f
        sys.setprofile(None)
        ours = ("mpsshim/ops/", "/kernel_limits/", "/kernel_bugs/", "/missing_ops")
        print(*[file for file in files if any(part in file for part in ours)])
    """
    assert run(code).stdout.split() == []
