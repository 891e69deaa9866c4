"""Facts, edits that wait for them, and the pause."""

import os
import sys
import threading
import types

import pytest
import torch
from helpers import f64, mps

import mpsshim
from mpsshim.base import locks
from mpsshim.patching.facts import Fact


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec("def answer(): return 1", vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


@pytest.fixture
def edits():
    made = mpsshim.Edits("test")
    yield made
    made.undo()


def doubled(function):
    return 2 * function()


def test_an_install_waits_for_its_fact_and_runs_once(edits):
    implied, calls = Fact(), []
    fact = Fact(implied)
    edits.when(fact, lambda _: calls.append("fact"))
    edits.when(implied, lambda _: calls.append("implied"))
    assert calls == []
    fact.establish(), fact.establish()
    edits.when(fact, lambda _: calls.append("at once"))
    assert calls == ["implied", "fact", "at once"]


def test_undone_edits_install_nothing(edits, library):
    fact = Fact()
    edits.when(fact, lambda edits: edits.wrap(library, "answer", doubled))
    edits.undo()
    fact.establish()
    assert library.answer() == 1
    with pytest.raises(RuntimeError, match="have been undone"):
        edits.wrap(library, "answer", doubled)


def test_a_late_wrapper_reaches_imported_names_and_their_aliases(edits, library, monkeypatch):
    user, fact, original = types.ModuleType("user"), Fact(), library.answer
    monkeypatch.setitem(sys.modules, "user", user)
    edits.when(fact, lambda edits: edits.wrap(library, "answer", doubled))
    exec("from library import answer, answer as reply", vars(user))
    fact.establish()
    assert (user.answer(), user.reply()) == (2, 2)
    edits.undo()
    assert user.answer is user.reply is original


def test_a_dormant_wrapper_reaches_a_stored_function(edits, library):
    fact, original = Fact(), library.answer
    edits.dormant_until(fact).wrap(library, "answer", doubled)
    stored = [library.answer]
    assert stored[0]() == 1
    fact.establish()
    assert stored[0]() == 2
    edits.undo()
    assert library.answer is original and stored[0]() == 1


def test_a_failed_install_is_reported_and_stops_no_other(edits):
    fact, calls = Fact(), []
    edits.when(fact, lambda _: {}["no such name"])
    edits.when(fact, calls.append)
    with pytest.warns(UserWarning, match="no such name"):
        fact.establish()
    assert calls == [edits] and "no such name" in edits.lost_parts()[0]


def test_no_thread_goes_on_before_the_install_is_done(edits):
    fact, started, order = Fact(), threading.Event(), []
    other = threading.Thread(target=lambda: (started.set(), fact.establish(), order.append("on")))

    def install(_):
        other.start(), started.wait(), other.join(0.05)
        order.append("installed")

    edits.when(fact, install)
    fact.establish()
    other.join()
    assert order == ["installed", "on"]


@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_take_a_lock_that_another_thread_held():
    lock, held, may_end = locks.new_lock(), threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (lock.acquire(), held.set(), may_end.wait()))
    thread.start(), held.wait()
    if (child := os.fork()) == 0:
        os._exit(0 if lock.acquire(blocking=False) else 1)
    may_end.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_pause_switches_wrappers_and_attributes_but_not_what_stays(edits, library):
    edits.wrap(library, "answer", doubled)
    edits.set(library, "added", True)
    staying = edits.nested("staying")
    staying.stays = True
    staying.wrap(library, "answer", lambda function: function() + 10)
    assert library.answer() == 12
    with mpsshim.disabled():
        assert library.answer() == 11 and not hasattr(library, "added")
    assert library.answer() == 12 and library.added


@pytest.mark.simulator
def test_inside_disabled_torch_fails_as_it_does_without_the_shim():
    mpsshim.enable()
    with mpsshim.disabled():
        with pytest.raises(TypeError, match="float64"):
            f64(1).to("mps")
        with pytest.raises(NotImplementedError, match="not currently implemented for the MPS"):
            torch.special.ndtri(mps(0.5))
    assert (f64(1).to("mps").item(), torch.special.ndtri(mps(0.5)).item()) == (1, 0)


def test_a_patch_can_be_turned_on_inside_disabled():
    with mpsshim.disabled():
        mpsshim.enable("narrow_float64")
        with pytest.raises(TypeError, match="float64"):
            f64(1).to("mps")
    assert f64(1).to("mps").item() == 1


def test_disabled_is_safe_inside_a_backward_hook():
    def gradient(device):
        x = torch.ones(3, device=device, requires_grad=True)
        y = torch.special.log_ndtr(x)
        y.register_hook(mpsshim.disabled()(lambda grad: grad * 2))
        y.sum().backward()
        return x.grad.cpu()

    mpsshim.enable()
    torch.testing.assert_close(gradient("mps"), gradient("cpu"))
