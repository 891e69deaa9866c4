"""The simulator's one exception."""


class SimulatorError(RuntimeError):
    """The simulated device cannot be provided; the message says why."""
