"""Count each use of a stand-in for the summary, and refuse what one lacks."""

from typing import NoReturn

from mpsshim.pytorch import compiler
from mpsshim.recording import events


@compiler.run_while_tracing
def record(name: str) -> None:
    events.record("stand_ins", "workaround", name, message="stand-in")


def refuse(name: str, what: str) -> NoReturn:
    raise NotImplementedError(f"mpsshim's stand-in for {name} does not support {what}")
