"""Plain-text and HTML tables, for terminals and notebooks."""

from collections.abc import Sequence

from .registry import Status

Rows = Sequence[Sequence[str]]


def as_text(header: Sequence[str], rows: Rows) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_html(header: Sequence[str], rows: Rows) -> str:
    import html

    def line(tag: str, cells: Sequence[str]) -> str:
        opening = f'<{tag} style="text-align: left">'
        return f"<tr>{''.join(f'{opening}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


class StatusTable(dict[str, Status]):
    """What `mpsshim.status()` returns: a dict that shows as a table."""

    _HEADER = ("patch", "state", "reason")

    def __repr__(self) -> str:
        return as_text(self._HEADER, self._rows())

    def _repr_html_(self) -> str:
        return as_html(self._HEADER, self._rows())

    def _rows(self) -> Rows:
        return [(name, str(record.state), record.reason) for name, record in self.items()]
