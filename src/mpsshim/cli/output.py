"""Text for the terminal, wrapped to its width. A pipe gets 80 columns."""

import shutil
import textwrap

_WIDEST = 100  # longer lines are hard to read


def print_wrapped(text: str, label: str = "", indent: int = 0) -> None:
    """Print a paragraph, indented, with a label in the margin of its first line.

    Paths and names are never broken, so that they can be copied.
    """
    width = min(shutil.get_terminal_size().columns, _WIDEST) - 1
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=label.ljust(indent),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    print("\n".join(lines) or label)


def print_pairs(pairs: list[tuple[str, str]]) -> None:
    """Print labels in one column, and their texts in another."""
    indent = max((len(label) for label, _ in pairs), default=0) + 4
    for label, text in pairs:
        print_wrapped(text, f"  {label}", indent)


def print_heading(title: str) -> None:
    print()
    print_wrapped(title)
