"""The life cycle of a process: the facts about it that can become true, and then stay true.

What is not needed from the start waits for one of these, through `Edits.when`. The facts lie outside
every patch, so a patch that is turned off and on again finds them as they were.
"""

from collections.abc import Callable

from mpsshim.base.locks import new_lock
from mpsshim.patching import collector, rebinding

LOCK = new_lock()  # held for every change to what is installed


class Fact:
    def __init__(self, *implied: "Fact") -> None:
        self.holds = False
        self.waiting: dict[Callable[[], object], None] = {}  # a queue that an action can leave
        self._implied = implied

    def establish(self) -> None:
        """Make the fact true. In every thread, this returns only when what waited is installed."""
        if self.holds:
            return
        with LOCK, collector.paused(), rebinding.one_batch():
            for fact in self._implied:
                fact.establish()
            while self.waiting:
                action = next(iter(self.waiting))
                del self.waiting[action]
                action()
            self.holds = True


MPS_IS_USED = Fact()  # a tensor was asked for on `mps`, wherever it was then put
DEVICE_EXISTS = Fact()  # the Metal device, which a question about it creates too
TENSOR_IS_ON_GPU = Fact(MPS_IS_USED, DEVICE_EXISTS)
GPU_COMPUTED = Fact(TENSOR_IS_ON_GPU)  # it did more than hold a tensor
FLOATS_NEED_A_LOOK = Fact()  # Python's, in arithmetic; one test in place of two
NARROWED = Fact(MPS_IS_USED, FLOATS_NEED_A_LOOK)
EXACT_WAS_SELECTED = Fact()
HOSTED = Fact(MPS_IS_USED, EXACT_WAS_SELECTED)  # a sparse tensor needs what an exact one does
FLOAT64_WAS_DEFAULT = Fact(FLOATS_NEED_A_LOOK)
SCALAR_NEEDS_GRADIENT = Fact()  # a 0-dim float64 tensor on the CPU
SECOND_THREAD_STARTED = Fact()
INNER_CALLS_NEED_REMEDIES = Fact()  # those of TorchScript, say, or of a very large `einsum`
GRADIENT_WAS_DIFFERENTIATED = Fact()
PROCESS_GROUP_EXISTS = Fact()
FORKED_WITH_DEVICE = Fact()  # this process cannot use MPS
