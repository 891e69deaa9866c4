"""The IPython shell that a notebook runs in."""

import sys
from typing import Any


def current() -> Any:
    """None outside IPython, which is never imported for this."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_of(filename: str) -> str | None:
    """The label, as in `In[3]`, of the cell whose code has this file name."""
    name_cell = getattr(getattr(current(), "compile", None), "format_code_name", None)
    found = name_cell and name_cell(filename)
    return str(found[1]) if found else None
