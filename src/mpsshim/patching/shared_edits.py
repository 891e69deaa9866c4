"""Edits that several patches need: made for the first of them, and undone after the last."""

from collections.abc import Callable

from mpsshim.patching.edits import Edits


class shared:
    """Decorates a function that makes edits, so that they are made once however many ask.

    Their wrappers lie inside those of every patch.
    """

    def __init__(self, install: Callable[[Edits], None]) -> None:
        self._install = install
        self._users = 0
        self._edits: Edits | None = None

    def __call__(self, user: Edits) -> None:
        self._users += 1
        user.on_undo(self._release)
        if self._edits is None:
            name = f"{self._install.__module__}.{self._install.__name__}"
            self._edits = Edits(name, late=user.late)
            self._install(self._edits)
        user.parts.append(self._edits)

    def _release(self) -> None:
        self._users -= 1
        if not self._users and self._edits is not None:
            edits, self._edits = self._edits, None
            edits.undo()
