"""The simulator's one exception."""


class SimulatorError(RuntimeError):
    """The simulated device cannot be provided; the message says why."""


class SimulatedAbort(Exception):
    """A Mac would have ended the process in the block of `surviving_aborts`."""
