"""The IPython shell that a notebook runs in."""

import sys
import traceback
from typing import Any


def current() -> Any:
    """The running shell, or None. IPython is never imported for this."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_of(filename: str) -> str | None:
    """The label, as in `In[3]`, of the cell whose code has this file name."""
    name_cell = getattr(getattr(current(), "compile", None), "format_code_name", None)
    found = name_cell and name_cell(filename)
    return str(found[1]) if found else None


def cells_run() -> int:
    """A number that changes with each cell, and never outside IPython."""
    return int(getattr(current(), "execution_count", 0))


def is_inside_a_cell() -> bool:
    """Whether a cell is still running. Magics such as `%%capture` run one cell inside another."""
    runner = type(current()).run_code.__code__
    return any(frame.f_code is runner for frame, _ in traceback.walk_stack(None))
