"""Stand-ins for CUDA's streams and events. MPS has one queue, so there is nothing to wait for.

Their `__class__` is the real one, for `isinstance`.
"""

import time
from typing import Any

import torch

from mpsshim.pytorch.operands import MPS


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    __class__ = property(lambda self: torch.cuda.Event)
    wait = synchronize = nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.recorded_at: float | None = None

    def record(self, stream: object = None) -> None:
        torch.mps.synchronize()
        self.recorded_at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if self.recorded_at is None or end_event.recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event.recorded_at - self.recorded_at) * 1000


class Stream:
    __class__ = property(lambda self: torch.cuda.Stream)
    device = MPS
    __init__ = __exit__ = wait_stream = wait_event = nothing

    def __enter__(self) -> "Stream":
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def query(self) -> bool:
        torch.mps.synchronize()
        return True
