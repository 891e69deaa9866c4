"""Edits that several patches need: made for the first of them, and undone after the last."""

import functools
from collections.abc import Callable

from .edits import Edits


def shared(install: Callable[[Edits], None]) -> Callable[[Edits], None]:
    """Decorate a function that makes edits, so that they are made once however many ask."""
    users: list[Edits] = []
    common: list[Edits] = []

    def release(user: Edits) -> None:
        users.remove(user)
        if not users:
            common.pop().undo()

    @functools.wraps(install)
    def acquire(user: Edits) -> None:
        users.append(user)
        user.on_undo(functools.partial(release, user))
        if not common:
            common.append(Edits(install.__module__, late=user.late))
            install(common[0])

    return acquire
