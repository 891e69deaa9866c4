"""The kinds of message that the summary has. Each name has a paragraph in the manual."""

import enum
import os
import re
import shlex
import sys
from typing import NamedTuple

from mpsshim.base import settings, shell
from mpsshim.recording.events import Event, Kind


class Weight(enum.Enum):
    RESULT = enum.auto()  # it bears on the numbers, so each entry has a line
    ADVICE = enum.auto()  # the numbers are right, and the user has something to mend
    PLACE = enum.auto()  # it says where the work ran
    SUBSTITUTE = enum.auto()  # the program got something else than it named, so it has one line
    EVIDENCE = enum.auto()  # it says what was checked
    HARMLESS = enum.auto()  # folded into one line


class Message(NamedTuple):
    name: str
    weight: Weight
    words: str = ""  # the verdict on the numbers or, if it is harmless, what happened
    remedy: str = ""  # if it has none, each event's own advice serves


KEEP_FLOAT64 = f"{settings.EXACT_REMEDY}, and run again; if the result changes, use the new one"
FLOAT64_IF_IT_MATTERS = settings.EXACT_REMEDY  # the summary puts `how_to_compare()` before it
_ASK_FOR_MPS = (
    'pass accelerator="mps" (scvi-tools, cell2location, Lightning) or device="mps", or move the '
    'model and the data with .to("mps")'
)
CHOOSE_DEVICE = f"mpsshim does not choose the device: {_ASK_FOR_MPS}"
REDIRECT_CUDA = "set MPSSHIM_CUDA=1 to run its CUDA code on Apple's GPU"
_DID_NOT_FIT = "The GPU has no float64, and some values did not fit into float32"
# The mildest damage: a value that is too small for float32 seldom counts.
_UNDERFLOW = Message(
    "damaged", Weight.RESULT, f"Check them first. {_DID_NOT_FIT}", FLOAT64_IF_IT_MATTERS
)

# The gravest first.
ALL = (
    Message("wrong-result", Weight.RESULT, "No. The GPU gave a wrong result"),
    Message(
        "nan", Weight.RESULT, "Not if they depend on this. A calculation gave NaN (not a number)"
    ),
    Message("damaged", Weight.RESULT, f"No. {_DID_NOT_FIT}", KEEP_FLOAT64),
    Message(
        "jitter",
        Weight.RESULT,
        "No. A matrix needed more digits than float32 has, so the loss may be far off",
        KEEP_FLOAT64,
    ),
    Message(
        "stopped",
        Weight.RESULT,
        "Not as a finished result. The program, or a part of it, ended in an error",
        "read the error above, and run again",
    ),
    Message(
        "not-shared",
        Weight.RESULT,
        "Not if your processes must see each other's changes, since each has its own copy",
        "keep what processes must share on the CPU",
    ),
    Message(
        "threads",
        Weight.RESULT,
        "Not if two threads used the GPU at the same time",
        "keep the GPU's work in one thread, or upgrade to torch 2.15",
    ),
    Message(
        "memory",
        Weight.RESULT,
        "Check them first. The GPU was short of memory, and may have given zeros",
        "use a smaller batch or model, or upgrade to torch 2.15, which raises an error in that case",
    ),
    Message(
        "patch-failed",
        Weight.RESULT,
        "Check them first. A part of mpsshim could not start",
        "run `mpsshim doctor`, and compare a short run with the CPU",
    ),
    _UNDERFLOW,
    Message(
        "float32",
        Weight.RESULT,
        "Check them first. The GPU has no float64, so some values kept 7 digits instead of 16",
        FLOAT64_IF_IT_MATTERS,
    ),
    Message(
        "float32-model",
        Weight.RESULT,
        "Check them first. float64 data met a float32 model, and kept 7 digits instead of 16",
    ),
    Message(
        "repaired",
        Weight.RESULT,
        "Yes, as far as mpsshim can tell. The GPU had a fault, and mpsshim repaired it in time",
    ),
    Message("checked", Weight.EVIDENCE),
    Message(
        "cuda",
        Weight.SUBSTITUTE,
        'CUDA was redirected to MPS; code that tests device.type == "cuda" takes its other branch',
    ),
    Message("stand-in", Weight.SUBSTITUTE, "plain PyTorch stood in for"),
    Message("wrong-device", Weight.ADVICE),
    Message("gpu-unused", Weight.PLACE, remedy=CHOOSE_DEVICE),
    Message(
        "cpu-training", Weight.PLACE, remedy=f"if that model is not on the GPU, {_ASK_FOR_MPS}"
    ),
    Message("gpu-gave-nothing", Weight.PLACE),
    Message("float64-on-cpu", Weight.HARMLESS, "float64 work ran on the CPU"),
    Message("sparse-on-cpu", Weight.HARMLESS, "sparse work ran on the CPU"),
    Message("cpu-fallback", Weight.HARMLESS, "the CPU stood in for the GPU"),
    Message("copied", Weight.HARMLESS, "data was copied between devices or processes"),
    Message("cache-emptied", Weight.HARMLESS, "unused GPU memory was given back"),
    Message("uncompiled", Weight.HARMLESS, "graphs ran without being compiled"),
    Message("workaround", Weight.HARMLESS, "calls were made in another way"),
)

_SETTING = re.compile(r"MPSSHIM\w*=[\w:.,]*\w")
_BY_NAME = {message.name: message for message in reversed(ALL)} | {"underflow": _UNDERFLOW}
_BY_KIND: dict[Kind, str] = {
    "narrowed": "float32",
    "cpu": "cpu-fallback",
    "workaround": "workaround",
    "moved": "copied",
    "finding": "wrong-result",
}


def of(event: Event) -> Message | None:
    """The message that the event names, or else that of its kind. A note may have none."""
    return _BY_NAME.get(event.message or _BY_KIND.get(event.kind, ""))


def name_of(event: Event) -> str:
    message = of(event)
    return message.name if message else ""


def how_to_compare() -> str:
    """What the reader runs to compare this program with the CPU."""
    if shell.current():
        return "`mpsshim.compare(function)` on a function that does your analysis"
    started = sys.argv[0] if sys.argv else ""
    is_module = getattr(sys.modules.get("__main__"), "__spec__", None) is not None
    is_script = started.endswith(".py") and not is_module and os.path.isfile(started)
    words = ["--cuda"] if settings.mode("cuda") == "on" else []
    return f"`mpsshim compare {shlex.join([*words, started if is_script else 'train.py'])}`"


def how_to_set(advice: str) -> str:
    """How the reader sets the variables that some advice names, if it names any."""
    if not (assignments := _SETTING.findall(advice)):
        return ""
    if shell.current():
        lines = " and ".join(f"`%env {assignment}`" for assignment in assignments)
        return f"(Restart the kernel, and put {lines} at the top of the first cell.)"
    return f"(Begin your command with `{' '.join(assignments)}`.)"
