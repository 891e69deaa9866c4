"""What libraries read from a hosted tensor's class, and what a user's subclass keeps."""

import abc
import copy
import importlib
import pickle

import pytest
import torch
from helpers import f64, needs, run
from torch import nn

pytestmark = pytest.mark.usefixtures("exact")


def matrix(device):
    return (f64(2, 1, 1, 3).view(2, 2) + 1e-12).to(device)


def test_the_class_bears_the_plain_classes_name_and_is_pickled_as_that():
    for make in (torch.clone, nn.Parameter):
        hosted, plain = (type(make(matrix(device))) for device in ("mps", "cpu"))
        assert repr(hosted) == repr(plain) and hosted.__module__ == plain.__module__
        assert pickle.loads(pickle.dumps(hosted)) is plain
        assert b"mpsshim" not in pickle.dumps(hosted)


LIBRARIES = {
    "opt_einsum": lambda library, a: library.contract("ij,jk,kl->il", a, a, a),
    "autoray": lambda library, a: library.do("linalg.inv", a) + library.do("ones", (2,), like=a),
    "einops": lambda library, a: library.reduce(
        library.repeat(a, "i j -> i j 3"), "i j k -> j", "sum"
    ),
    "array_api_compat": lambda library, a: library.array_namespace(a).vecdot(a, a),
    "lab.torch": lambda library, a: library.cholesky(library.eye(a) + a),  # it dispatches by plum
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=needs(n.split(".")[0])) for n in LIBRARIES])
def test_a_library_takes_it_for_a_torch_tensor(name):
    library = importlib.import_module(name)
    got, wanted = (LIBRARIES[name](library, matrix(device)) for device in ("mps", "cpu"))
    assert got.is_mps and got.dtype is torch.float64 and got.cpu().equal(wanted)


@pytest.mark.slow
@needs("scipy")
def test_scipy_computes_with_torch():
    code = """
        import mpsshim, scipy.special, torch
        x = torch.tensor([0.5, 1 + 1e-12], dtype=torch.float64)
        got = scipy.special.logsumexp(x.to("mps"))
        assert got.is_mps and got.item() == scipy.special.logsumexp(x).item()
    """
    run(code, SCIPY_ARRAY_API=1, MPSSHIM_FLOAT64="exact")


class Bare(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class WithUnit(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.unit = "m"
        return result


class Rewrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not isinstance(result, cls)
        return torch.Tensor.as_subclass(result, cls) if is_new else result


OPERATIONS = {
    "arithmetic": lambda x: 1 - x * x / 2,
    "beside float32": lambda x: torch.ones(2, device=x.device) + x,
    "in place": lambda x: x.clone().add_(1),
    "index": lambda x: x[x > 1.5],
    "row": lambda x: next(iter(x)),
    "data": lambda x: x.data,
    "transposed": lambda x: x.T,
    "real": lambda x: (x * 1j).imag,
    "float": lambda x: x.float(),
    "float and back": lambda x: x.float().double(),
    "there and back": lambda x: x.cpu().to(x.device),
    "type_as": lambda x: x.float().type_as(x),
    "tuple": lambda x: x.max(0).values,
    "list": lambda x: torch.cat([x, x]).chunk(2)[1],
    "like": lambda x: torch.ones_like(x),
    "new": lambda x: x.float().new_ones(2, dtype=torch.float64),
    "sum": lambda x: x.float().sum(dtype=torch.float64),
    "linear": lambda x: nn.functional.linear(x, x),
    "broadcast": lambda x: torch.broadcast_tensors(x[0], x)[0],
    "constructor": lambda x: type(x)(x),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.copy,
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", [Bare, Slotted, WithUnit, Rewrapping])
@pytest.mark.slow
def test_a_subclass_survives_an_operation(kind, operation):
    operate, original = OPERATIONS[operation], matrix("cpu").as_subclass(kind)
    wanted, got = operate(original.clone()), operate(original.to("mps"))
    assert isinstance(got, kind) == isinstance(wanted, kind) and repr(type(got)) == repr(
        type(wanted)
    )
    assert (got.device.type, got.dtype, got.tolist()) == ("mps", wanted.dtype, wanted.tolist())
    assert getattr(got, "unit", None) == getattr(wanted, "unit", None)


def test_a_subclasses_own_members_come_first():
    class Padded(torch.Tensor):
        shape = property(lambda self: (*super().shape, 1))

        def size(self):
            return ("rows", super().size(0))

        def __add__(self, other):
            return super().__add__(2 * other)

        def __repr__(self):
            return f"padded on {self.device.type}"

    x = matrix("mps").as_subclass(Padded)
    assert (x.shape, x.size(), repr(x)) == ((2, 2, 1), ("rows", 2), "padded on mps")
    assert (x + 1).tolist() == (matrix("cpu") + 2).tolist()


def test_a_subclasses_handler_sees_queries_too():
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            is_count = function is torch.Tensor.numel
            return -1 if is_count else super().__torch_function__(function, types, args, kwargs)

    assert matrix("mps").as_subclass(Counted).numel() == -1


def test_registers_of_subclasses_see_nothing_new():
    seen = []

    class Registering(abc.ABCMeta, type(torch.Tensor)):
        def __init__(cls, name, *rest, **options):
            super().__init__(name, *rest)
            seen.append(name)

    class Base(torch.Tensor, metaclass=Registering):
        def __init_subclass__(cls, *, unit):
            seen.append(unit)

    class Length(Base, unit="m"):
        pass

    x = matrix("mps").as_subclass(Length) * 2
    assert isinstance(x, Length) and x.is_mps and seen == ["Base", "m", "Length"]


@pytest.mark.parametrize("kind", [torch.Tensor, Bare])
def test_a_constructor_keeps_the_place(kind):
    x = matrix("mps")
    made = kind(x)
    assert isinstance(made, kind) and made.is_mps and made.equal(x)
    assert kind(x.cpu()).is_cpu


def test_a_hosted_and_a_float32_tensor_are_of_one_class_to_its_methods():
    class Quantity(torch.Tensor):
        made = 0

        def __radd__(self, other):
            return "reflected"

        def is_like(self, other):
            type(self).made += 1
            return isinstance(other, type(self))

    x = matrix("mps")
    exact, small = x.as_subclass(Quantity), x.float().as_subclass(Quantity)
    assert x + small == x + exact == "reflected"
    assert exact.is_like(small) and small.is_like(exact) and not exact.is_like(x)
    assert Quantity.made == 3 and isinstance(x.float().to(exact), Quantity)


def test_a_handler_may_call_other_functions():
    class Subtracting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            function = torch.sub if function is torch.add else function
            return super().__torch_function__(function, types, args, kwargs)

    got = torch.add(matrix("mps").as_subclass(Subtracting), torch.ones(2, device="mps"))
    assert isinstance(got, Subtracting) and got.is_mps
    assert got.tolist() == (matrix("cpu") - 1).tolist()
