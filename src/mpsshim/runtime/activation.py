"""What `import mpsshim` does. This is the only place that wires the parts together."""

import functools
import importlib
from types import ModuleType

from mpsshim.base import settings
from mpsshim.patching import import_hooks
from mpsshim.runtime import at_exit, error_hints, intent, manager, notebook, supply


@functools.cache
def activate() -> None:
    """Watch for torch and for each patch's library. A second call does nothing."""
    import_hooks.watch("torch", _start_simulator)  # first: torch remembers "MPS is not available"
    if settings.all_off():
        return
    intent.note_import()
    at_exit.install()
    error_hints.install()
    import_hooks.watch("torch", lambda torch: error_hints.watch_prompt())
    import_hooks.watch("torch", lambda torch: notebook.install())
    supply.install()
    manager.install()
    # A program may import the simulator itself, after the patches have found no device.
    import_hooks.watch("mpsshim_simulator", lambda simulator: manager.reconcile())


def load_into_shell() -> None:
    """Turn the shim on in IPython. It may have started before the shell did, or been unloaded."""
    intent.note_request()
    notebook.install()
    manager.enable()


def _start_simulator(torch: ModuleType) -> None:
    if settings.switch("MPSSHIM_SIMULATE"):
        importlib.import_module("mpsshim_simulator.control").start_if_asked()
