"""Pause the patches without undoing them, which is cheap, and safe in the middle of any call.

Attributes are switched here. Kernels, dispatch modes and hooks stay registered, and ask `is_on`.
"""

from typing import Any, NamedTuple

ABSENT = object()  # as a value: the owner has no such attribute


class Switch(NamedTuple):
    owner: Any
    name: str
    running: object
    paused: object


is_on = False
switches: dict[object, Switch] = {}


def add(key: object, switch: Switch) -> None:
    """Set an attribute, and keep it in step with the pause."""
    assign(switch.owner, switch.name, switch.paused if is_on else switch.running)
    switches[key] = switch


def remove(key: object) -> None:
    owner, name, _, paused = switches.pop(key)
    assign(owner, name, paused)


def turn(on: bool) -> None:
    global is_on
    if on is not is_on:
        is_on = on
        for owner, name, running, paused in (
            reversed(switches.values()) if on else switches.values()
        ):
            assign(owner, name, paused if on else running)


def assign(owner: Any, name: str, value: object) -> None:
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
