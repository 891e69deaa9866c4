"""What a run is asked to do, and what it leaves behind. Its steps go to a file as they end."""

import dataclasses
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from mpsshim.comparing.sketches import Sketch
from mpsshim.recording.events import Event

Kind = Literal["output", "loss", "gradient", "update", "parameter", "download", "result", "course"]
OF_PARAMETERS: tuple[Kind, ...] = ("gradient", "update", "parameter")
# A kind, what it is of (a parameter's number, a module, a line or a result), and which turn of that.
Key = tuple[Kind, int | str, int]


TURNS_KEPT = 32  # of one line or module in a step; later turns are mixed into as many more


class Noise(NamedTuple):
    """How a reference's results are moved. A negative size moves each the other way."""

    seed: int
    size: int  # the most units in the last place


@dataclasses.dataclass(frozen=True)
class Request:
    on_gpu: bool
    steps: int | None  # None runs to the end
    noise: Noise | None = None
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # a remedy that is tried
    is_timed: bool = False

    def describe(self) -> str:
        if self.on_gpu:
            return " ".join(("the GPU", *(f"with {k}={v}" for k, v in self.variables.items())))
        return "the CPU, with other rounding" if self.noise else "the CPU"


class Observation(NamedTuple):
    sketch: Sketch
    name: str  # for people
    site: str  # the user's line
    on_gpu: bool
    is_users: bool = False  # of the user's own line or outermost module, which both runs must reach
    slack: float = 0.0  # a distance that storing the values in float32 accounts for


@dataclasses.dataclass
class Step:
    """What was seen up to the end of one optimizer step, or after the last."""

    number: int
    seen: dict[Key, Observation] = dataclasses.field(default_factory=dict)
    turns: dict[tuple[Kind, int | str], int] = dataclasses.field(default_factory=dict)
    is_training: bool = False


@dataclasses.dataclass
class Run:
    path: Path
    error: str | None = None
    was_stopped: bool = False  # after its steps, before the program's end
    used_gpu: bool = False
    seconds: float | None = None  # of a step, or of the whole program, with the instruments off
    events: list[Event] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    machine: dict[str, str | bool | None] = dataclasses.field(default_factory=dict)

    def append(self, step: Step) -> None:
        with self.path.open("ab") as file:
            pickle.dump(step, file)

    def steps(self) -> Iterator[Step]:
        """The steps that were written whole, which after a crash may be none."""
        self.path.touch()
        with self.path.open("rb") as file:
            while True:
                try:
                    yield pickle.load(file)
                except (EOFError, pickle.UnpicklingError):
                    return
