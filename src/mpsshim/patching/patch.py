"""The record that describes a patch, and the states that a patch can be in."""

import dataclasses
import enum
from typing import NamedTuple

from mpsshim.base import tables
from mpsshim.base.settings import Mode


class State(str, enum.Enum):
    PENDING = "pending"
    APPLIED = "applied"
    NOT_NEEDED = "not_needed"
    DISABLED = "disabled"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class Patch:
    """What mpsshim knows of a patch before it loads the patch's code. Provisional.

    The module named by `code` defines `apply(edits)`. It may define `unneeded()`, which returns a
    reason not to apply it even when it is `on`, and `probe()`, which `mpsshim doctor` calls: it
    must raise without the patch and return with it.
    """

    name: str
    summary: str
    code: str
    target: str = "torch"  # the module whose import the patch waits for
    versions: str = ""  # the releases of the target's package that need it, as in "<2.8"
    default: Mode = "auto"
    errors: str = ""  # a regular expression for the error messages that it cures
    tested: str = ""  # the releases of a library that the patch is tested on, as in "==0.14.*"
    distribution: str = ""  # the library's name on PyPI, if that is not its import name
    serves_cuda: bool = False  # whether it helps on a machine that has CUDA and no MPS
    landmark: str = ""  # a submodule, which tells the library from a user's module of its name

    @property
    def package(self) -> str:
        return self.target.partition(".")[0]


class Status(NamedTuple):
    name: str
    state: State
    reason: str


class StatusTable(dict[str, Status]):
    """What `mpsshim.status()` returns: a dict that shows as a table."""

    _HEADER = ("patch", "state", "reason")

    def __repr__(self) -> str:
        return tables.as_text(self._HEADER, self._rows())

    def _repr_html_(self) -> str:
        return tables.as_html(self._HEADER, self._rows())

    def _rows(self) -> tables.Rows:
        return [(name, str(record.state), record.reason) for name, record in self.items()]
