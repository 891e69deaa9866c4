"""The outcome of a comparison, as words, as data and as HTML."""

import dataclasses
import html
import math
from typing import Any, Literal

from mpsshim.base import tables
from mpsshim.comparing import plot, wording
from mpsshim.comparing.judge import Judgement
from mpsshim.recording.events import Event
from mpsshim.recording.formatting import REPRODUCTION

Verdict = Literal["agree", "differ", "unknown"]

FORMAT = 1
_HEADLINES = {
    "agree": "The GPU agrees with the CPU.",
    "differ": "The GPU differs from the CPU.",
    "unknown": "No verdict.",
}


@dataclasses.dataclass
class Remedy:
    """Settings with which a run on the GPU agreed."""

    variables: dict[str, str]
    ops: list[str] = dataclasses.field(default_factory=list)  # that `heal` found wrong
    reproductions: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, variables: dict[str, str], findings: list[Event]) -> "Remedy":
        ops = dict.fromkeys(event.what.partition(" ")[0] for event in findings)
        parts = ((e.advice or "").removesuffix(")").partition(REPRODUCTION) for e in findings)
        return cls(variables, list(ops), [path for _, _, path in parts if path])

    def describe(self) -> str:
        causes = ["narrowing float64 to float32"] if "MPSSHIM_FLOAT64" in self.variables else []
        causes += [f"a wrong result of {', '.join(self.ops)} on the GPU"] if self.ops else []
        text = f"Set {wording.as_settings(self.variables)}: with that, the GPU agreed."
        text += f" The cause is {' and '.join(causes)}." if causes else ""
        scripts = ", ".join(self.reproductions)
        return f"{text} To report it to PyTorch, send {scripts}" if scripts else text


@dataclasses.dataclass(repr=False)
class Comparison:
    """What `mpsshim.compare` returns. `verdict` is "agree", "differ" or "unknown"."""

    verdict: Verdict
    reason: str | None = None  # why there is no verdict
    error: str | None = None  # with which a run stopped
    found: Judgement = dataclasses.field(default_factory=Judgement)
    remedy: Remedy | None = None
    tried: list[str] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    was_stopped: bool = False
    was_narrowed: bool = False
    kept_float64: bool = False
    seconds: tuple[float, float] | None = None  # on the GPU and on the CPU
    machine: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        lines = [self.headline(), *(f"  {label}: {text}" for label, text in self.rows())]
        return "\n".join([*lines, self.error] if self.error else lines)

    __repr__ = __str__

    def headline(self) -> str:
        return _HEADLINES[self.verdict].replace("GPU", self._device())

    def rows(self) -> list[tuple[str, str]]:
        """The verdict's details, each with its label."""
        if self.verdict == "unknown":
            return [("Why", self.reason or "")]
        if self.found.difference:
            uncured = (
                f"None was found; these did not help: {'; '.join(self.tried)}. Use the CPU for "
                "this analysis. If the program itself does something else on each device, that "
                "may be the cause."
            )
            return [
                ("First difference", wording.differs(self.found.difference)),
                ("Remedy", self.remedy.describe() if self.remedy else uncured),
            ]
        return [
            ("Compared", wording.extent(self.found)),
            ("Reach", wording.reach(self.found)),
            ("Not checked", f"{'; '.join(self._not_checked())}."),
            ("Speed", self._speed()),
            ("For a methods section", self._methods()),
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `json` can write. An infinite distance is None."""
        found, agrees = self.found, self.verdict == "agree"
        difference = found.difference and {
            k: _finite(v) for k, v in found.difference._asdict().items()
        }
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "text": str(self),
            "reason": self.reason,
            "error": self.error,
            "steps": found.steps,
            "digits": wording.digits(found.worst) if agrees else None,
            "hidden_from": found.hidden_from,
            "difference": difference,
            "remedy": self.remedy and dataclasses.asdict(self.remedy),
            "tried": list(self.tried),
            "not_checked": self._not_checked(),
            "seconds": self.seconds and dict(zip(("gpu", "cpu"), self.seconds, strict=True)),
            "methods": self._methods() if agrees else None,
            "distances": [{k: _finite(v) for k, v in p._asdict().items()} for p in found.points],
            "machine": dict(self.machine),
        }

    def _repr_html_(self) -> str:
        error = f"<pre>{html.escape(self.error)}</pre>" if self.error else ""
        table = tables.as_html(("mpsshim compare", self.headline()), self.rows())
        return f"<div>{table}{error}{plot.as_html(self.found.points)}</div>"

    def to_html(self) -> str:
        """A page that needs no other file."""
        style = "body{font-family:sans-serif;max-width:52em;margin:2em auto}td,th{padding:.4em}"
        head = f'<meta charset="utf-8"><title>mpsshim compare</title><style>{style}</style>'
        return f'<!doctype html><html lang="en"><head>{head}</head><body>{self._repr_html_()}</body></html>\n'

    def _device(self) -> str:
        return "simulated GPU" if self.machine.get("simulated") else "GPU"

    def _not_checked(self) -> list[str]:
        items = [
            "the GPU's own random numbers, since every run got the CPU's",
            "code from torch.compile, which ran uncompiled",
            "work in other processes",
        ]
        if self.was_stopped:
            items.append("what the program does after these steps")
        if hidden := list(map(wording.place, self.found.hidden.values())):
            more = f" and {len(hidden) - 3} more" if hidden[3:] else ""
            items.append(
                f"{', '.join(hidden[:3])}{more}, where rounding or NaNs hide any difference"
            )
        return items + self.unchecked

    def _speed(self) -> str:
        if self.machine.get("simulated"):
            return "Whether the GPU is faster cannot be known on the simulator."
        if self.seconds is None:
            return "The program ended before any steps could be timed; ask for fewer steps."
        gpu, cpu = self.seconds
        ratio = f"{max(gpu, cpu) / min(gpu, cpu):.1f} times {'faster' if gpu < cpu else 'slower'}"
        return f"The GPU was {ratio} than the CPU: {gpu:.3g} s against {cpu:.3g} s."

    def _methods(self) -> str:
        machine, found = self.machine, self.found
        where = f"on the GPU of a Mac ({machine['chip']}, macOS {machine['macos']})"
        where = "on mpsshim's simulated GPU, not on a Mac" if machine["simulated"] else where
        doubles = " Double-precision values were converted to single precision." * self.was_narrowed
        doubles += " Double-precision work ran on the CPU." * self.kept_float64
        over = f"over {wording.count(found.steps, 'training step')} " if found.steps else ""
        return (
            f"Computations ran with PyTorch {machine['torch']} and mpsshim {machine['mpsshim']} "
            f"{where}.{doubles} With the same random numbers, the results {over}differed from the "
            f"CPU's by no more than rounding (relative difference {max(found.worst, 1e-7):.0e} or less)."
        )


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
