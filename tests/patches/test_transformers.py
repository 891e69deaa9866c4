"""The real loader of transformers, on a device that crashes when two threads meet."""

import threading

import pytest
import torch
from helpers import TORCH, needs, recorded, same

import mpsshim
from mpsshim import simulator
from mpsshim.recording import events

pytestmark = [
    needs("transformers", "accelerate"),
    pytest.mark.slow,
    pytest.mark.skipif(TORCH >= 15, reason="threads are safe"),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("model")
    config = GPT2Config(
        vocab_size=50, n_embd=16, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return lambda **options: GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.simulator
@pytest.mark.parametrize("device_map", ["mps", {"": torch.device("mps", 0)}], ids=str)
def test_weights_are_loaded_in_one_thread(load, device_map, monkeypatch):
    monkeypatch.setattr("transformers.core_model_loading.GLOBAL_WORKERS", 4)
    crash = pytest.raises(simulator.SimulatedAbort, match="two threads")
    with crash, simulator.surviving_aborts(), simulator.races():
        load(device_map=device_map)
    for thread in threading.enumerate():  # the loader does not wait for its pool
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(5)
    mpsshim.enable("transformers")
    with simulator.surviving_aborts(), simulator.races():
        model = load(device_map=device_map)
    words = torch.tensor([[3, 1, 4, 1, 5]])
    assert model.device.type == "mps" and {event.patch for event in recorded()} == {"transformers"}
    same(model(words.to("mps")).logits, load()(words).logits.detach())


def test_with_every_patch_on_there_is_no_warning_of_threads(load):
    mpsshim.enable()
    load(device_map="mps").generate(torch.tensor([[3]], device="mps"), max_new_tokens=3)
    assert "threads" not in {note.message for note in events.notes()}


def test_loading_onto_the_cpu_keeps_its_pool(load):
    mpsshim.enable("transformers")
    assert load().device.type == "cpu" and not recorded()
