"""Write to stderr without ever raising. The code is shared with start-up and the simulator."""

from _mpsshim_env import nearest, say, warn

__all__ = ["nearest", "say", "warn"]
