"""Sort a run's entries by the summary's messages."""

from collections.abc import Iterable

from mpsshim.recording import messages
from mpsshim.recording.events import Event
from mpsshim.recording.messages import Message, Weight

Groups = dict[Message, list[Event]]  # the gravest message first, and its costliest event first


def grouped(found: Iterable[Event]) -> Groups:
    groups: Groups = {message: [] for message in messages.ALL}
    # float64 that the code asked for by name is more likely to matter than NumPy's.
    for event in sorted(found, key=lambda event: event.origin != "requested"):
        if message := messages.of(event):
            groups[message].append(event)
    return {message: members for message, members in groups.items() if members}


def of_weight(found: Iterable[Event], *weights: Weight) -> list[Event]:
    return [e for e in found if (message := messages.of(e)) and message.weight in weights]


def named(groups: Groups, name: str) -> list[Event]:
    return next((members for message, members in groups.items() if message.name == name), [])
