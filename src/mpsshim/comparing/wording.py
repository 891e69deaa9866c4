"""The sentences of a verdict."""

import math
import shlex

from mpsshim.comparing.judge import FLOOR, MARGIN, Difference, Judgement
from mpsshim.recording import formatting

CRASHED = "The run on the {} stopped with an error."
GPU_UNUSED = (
    'The program never used the GPU. mpsshim does not choose the device: ask for "mps" or, in code '
    "written for CUDA, add --cuda, or set MPSSHIM_CUDA=1."
)
NOTHING_FROM_GPU = (
    "The GPU was never used for anything that was compared: its models stayed on the CPU, or "
    "no value came back from the GPU. Work in other processes is not seen."
)
REFERENCE_ON_GPU = (
    'The CPU run used the GPU too, by a way on which "mps" cannot be read as the CPU, so there is '
    "nothing to compare the GPU with."
)
NOTHING_COMPARED = "Nothing was compared: the runs had no finite value in common."
ALL_HIDDEN = (
    "Nothing was compared: a change in the last digit alone changes this program's values "
    "altogether from the start, on the CPU too."
)
NAN_ON_CPU = "Nothing was compared: training gives NaNs from its first step, on the CPU too."
RESULT_NOT_COMPARED = (
    "Nothing of the function's result was compared. Return tensors, arrays, numbers or data frames, "
    "with values that a change in the last digit does not change altogether."
)
_SUBJECTS = {
    "course": "the course of the program",
    "output": "the output of {}",
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "update": "the optimizer's update of {}",
    "parameter": "the value of {}",
    "download": "a value that left the GPU or was read",
    "result": "{}",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def digits(distance: float) -> int:
    """How many significant digits a relative distance leaves alike; float32 has 7."""
    return 7 if distance <= 1e-7 else max(0, math.floor(-math.log10(min(distance, 1.0))))


def as_settings(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def place(difference: Difference) -> str:
    """The quantity, its step and the user's line."""
    step = f"in step {difference.step}, " if difference.step else ""
    line = f" ({formatting.short(difference.site)})" if difference.site else ""
    return f"{step}{_SUBJECTS[difference.kind].format(difference.name)}{line}"


def cpu_runs_disagree(difference: Difference) -> str:
    return (
        f"Two CPU runs disagree with each other, first {'' if difference.step else 'in '}"
        f"{place(difference)}. The program depends on something other than its seeds, such as the "
        "clock, a file outside its folder, or what an earlier run left behind."
    )


def differs(difference: Difference) -> str:
    where = place(difference)
    if difference.kind == "course":
        how = "differs: that line runs more or less often than on the CPU"
    elif math.isinf(difference.distance):
        how = "is missing in one run, or has another size or other NaNs than on the CPU"
    else:
        band = f"{difference.band:.0e}" if difference.band else "nothing"
        how = f"is {difference.distance:.1e} away from the CPU's, relatively; rounding explains {band}"
    others = f" With it, {count(difference.others, 'other value')} differed."
    return f"{where} {how}.{others if difference.others else ''}"


def extent(found: Judgement) -> str:
    """Over what the runs agree, and how closely."""
    first, least = digits(found.points[0].distance), digits(found.worst)
    if not found.steps:
        return f"{count(found.values, 'value')} agreed with the CPU's to {count(least, 'digit')}."
    later = f" at the first step, and to {least} or more throughout" if least < first else ""
    return (
        f"Over {count(found.steps, 'step')}, the losses, gradients and updated parameters are as "
        f"close to the CPU's as rounding allows. The gradients agree to {count(first, 'digit')}{later}."
    )


def reach(found: Judgement) -> str:
    """How small a fault would have shown, and from where none would."""
    smallest = max(MARGIN * found.points[0].band, FLOOR)
    seen = f"A relative error of about {smallest:.0e} or more would have shown"
    seen += " at the first step." if found.steps else "."
    if found.is_nan:
        return f"{seen} From step {found.hidden_from} the parameters have NaNs, on the CPU too."
    if found.hidden_from:
        return f"{seen} Beyond step {found.hidden_from - 1}, rounding alone hides everything."
    return f"{seen} Rounding hid none of these steps." if found.steps else seen
