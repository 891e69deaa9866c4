"""The summary. It answers three questions in plain words, in at most ten lines.

What may have changed a result comes first, then what to do, then where the work ran.
"""

import collections
from collections.abc import Iterable

from mpsshim.base import settings, shell, versions
from mpsshim.recording import checks, float64_work, formatting, gpu_use, messages
from mpsshim.recording.events import Event
from mpsshim.recording.messages import Message, Weight
from mpsshim.runtime import where
from mpsshim.runtime.grouping import Groups, grouped, named, of_weight

MOST_LINES = 10
_SETTLED = ("repaired", "stopped")  # they leave no doubt about a later cell
_NEVER_USED = "no work was seen on the GPU"


def if_worth_saying(
    found: list[Event], earlier: list[Event] | None = None, *, by_name: bool, is_over: bool
) -> str | None:
    """The summary if the shim has changed something, or one line if the GPU was passed by.

    Checks that found nothing get the summary too, or in a notebook one line if they met a new kind.

    Until the run `is_over`, only training on the CPU shows that the GPU was passed by.
    """
    if any(event.kind != "note" for event in found):
        return text(found, earlier)
    trained_on_cpu = by_name and gpu_use.trained_on_cpu_alone(found)
    has_warning = any(messages.name_of(e) != "stopped" for e in of_weight(found, Weight.RESULT))
    if checks.totals(found).kinds:
        if earlier is None or trained_on_cpu or has_warning:
            return text(found, earlier)
        return f"mpsshim: [checked] so far, {checks.describe(found + earlier)}."
    if not (trained_on_cpu or has_warning or (by_name and is_over)):
        return None
    so_far = found + (earlier or [])
    was_used = where.was_used(so_far)
    if was_used and (trained_on_cpu or has_warning):
        return text(found, earlier)
    is_passed_by = was_used is False and (trained_on_cpu or (by_name and is_over))
    if not (is_passed_by and versions.mps_available()):
        return None
    advice = gpu_use.advice(so_far, messages.CHOOSE_DEVICE)
    line = f"mpsshim: [gpu-unused] {_NEVER_USED}; {advice}. {messages.how_to_set(advice)}"
    return formatting.printable(line.rstrip())


def text(found: list[Event], earlier: list[Event] | None = None) -> str:
    """The summary of a run or, given the `earlier` entries of a notebook, of one cell."""
    scope = "this run" if earlier is None else "this cell"
    so_far = "" if earlier is None else "so far, "
    earlier = earlier or []
    groups = grouped(found)
    places = grouped(found + of_weight(earlier, Weight.HARMLESS))  # these are new only once
    is_passed_by = where.was_passed_by(places, found + earlier)
    harmless = [f"Harmless: {folded}."] if (folded := _harmless(groups)) else []
    checked = [f"  [checked] {so_far}{did}"] if (did := checks.describe(found + earlier)) else []
    last = [*_substitutes(groups), *harmless]
    listed, left_out = _listed(groups, room=MOST_LINES - 4 - len(last) - len(checked))
    device = ", on a simulated GPU" if versions.is_simulated() else ""
    lines = [
        f"Can I trust the numbers? {_verdict(groups, earlier, of_weight(listed, Weight.RESULT))}",
        *map(_entry, of_weight(listed, Weight.RESULT)),
        *_the_rest(left_out),
        *checked,
        f"What should I do? {_to_do(groups, listed, earlier, found + earlier, is_passed_by)}",
        *map(_entry, of_weight(listed, Weight.ADVICE)),
        f"Did it run on the GPU? {where.answer(places, found + earlier)}.",
        *last,
    ]
    title = f"mpsshim: summary of {scope}{device} (the manual explains each [name])"
    return "\n  ".join(map(formatting.printable, [title, *lines]))


def warnings(found: list[Event]) -> list[Event]:
    """What the summary warns of, that is no change and so is missing from the report's events."""
    shown = of_weight(found, Weight.RESULT, Weight.ADVICE, Weight.PLACE)
    notes = [event for event in shown if event.kind == "note"]
    if where.was_passed_by(grouped(found), found):
        advice = gpu_use.advice(found, messages.CHOOSE_DEVICE)
        notes.append(
            Event(
                gpu_use.PATCH,
                "note",
                _NEVER_USED,
                None,
                "",
                "",
                advice,
                count=1,
                message="gpu-unused",
            )
        )
    return notes


def _listed(groups: Groups, room: int) -> tuple[list[Event], list[Event]]:
    """The entries that get a line, and the others. Each message has one before any has two."""
    wanted = of_weight(
        (event for members in groups.values() for event in members), Weight.RESULT, Weight.ADVICE
    )
    if len(wanted) <= room:
        return wanted, []
    turn = {id(event): n for members in groups.values() for n, event in enumerate(members)}
    chosen = set(map(id, sorted(wanted, key=lambda event: turn[id(event)])[: room - 1]))
    return [e for e in wanted if id(e) in chosen], [e for e in wanted if id(e) not in chosen]


def _entry(event: Event) -> str:
    return f"  [{messages.name_of(event)}] {formatting.plain(event)}"


def _the_rest(left_out: list[Event]) -> list[str]:
    if not left_out:
        return []
    how = "mpsshim.report()" if shell.current() else "MPSSHIM_REPORT=report.json"
    return [f"  and {len(left_out)} more of {_tags(left_out)}; {how} lists the changes"]


def _tags(found: Iterable[Event]) -> str:
    return ", ".join(dict.fromkeys(f"[{messages.name_of(event)}]" for event in found))


def _doubts(found: Iterable[Event]) -> list[Event]:
    return [e for e in of_weight(found, Weight.RESULT) if messages.name_of(e) not in _SETTLED]


def _verdict(groups: Groups, earlier: list[Event], listed: list[Event]) -> str:
    end = ":" if listed else "."
    if not _doubts(listed) and (doubts := _doubts(earlier)):
        return f"Only if you have checked {_tags(doubts)}, which an earlier cell showed{end}"
    gravest = next((message for message in groups if message.weight is Weight.RESULT), None)
    return (gravest.words if gravest else "Yes, as far as mpsshim can tell") + end


def _to_do(
    groups: Groups,
    listed: list[Event],
    earlier: list[Event],
    so_far: list[Event],
    is_passed_by: bool,
) -> str:
    """The remedies, each once: those of the listed entries, and one for each other message."""
    needs_float64 = any(message.remedy is messages.KEEP_FLOAT64 for message in groups)
    remedies = [
        gpu_use.advice(so_far, message.remedy)
        if message.name == "cpu-training"
        else _remedy(message, event, needs_float64)
        for message, members in groups.items()
        for event in members
        if message.weight is not Weight.HARMLESS and (event is members[0] or event in listed)
    ]
    if is_passed_by and not (named(groups, "cpu-training") or named(groups, "stopped")):
        remedies.append(gpu_use.advice(so_far, messages.CHOOSE_DEVICE))
    sentences = [_sentence(remedy) for remedy in dict.fromkeys(remedies) if remedy]
    if not sentences:
        return "Nothing new." if _doubts(earlier) else "Nothing."
    for place, sentence in enumerate(sentences, start=1):
        if how := messages.how_to_set(sentence):
            sentences.insert(place, how)
            break
    return " ".join(sentences)


def _remedy(message: Message, event: Event, needs_float64: bool) -> str:
    """What to do about an event; never what is set already, or what the user has overruled.

    Where damage has shown that the run `needs_float64`, there is nothing left to find out.
    """
    advice, _ = formatting.split_advice(event)
    if message.remedy not in (messages.KEEP_FLOAT64, messages.FLOAT64_IF_IT_MATTERS):
        return message.remedy or advice
    if event.kind == "note" and advice:
        return advice
    if needs_float64:
        first, remedy = "", messages.KEEP_FLOAT64
    else:
        first = f"run {messages.how_to_compare()} to see whether the result changes; if it does, "
        remedy = message.remedy
    return {
        "auto": first + remedy,
        "narrow": f"{first}in place of your choice of narrow, {remedy}",
        "exact": "run these lines again if they ran before you chose exact; otherwise take out "
        'the mpsshim.float64("narrow") around them',
    }[settings.float64_mode()]


def _sentence(words: str) -> str:
    return f"{words if words.startswith('mpsshim') else words[0].upper() + words[1:]}."


def _substitutes(groups: Groups) -> Iterable[str]:
    """A line for each thing that the program named and did not get."""
    for message, members in groups.items():
        if message.name == "stand-in":
            uses = collections.Counter[str]()
            for event in members:
                uses[event.what] += event.count
            listed = ", ".join(f"{what} ({formatting.times(n)})" for what, n in uses.items())
            yield f"[{message.name}] {_sentence(f'{message.words} {listed}')}"
        elif message.weight is Weight.SUBSTITUTE:
            yield f"[{message.name}] {_sentence(message.words)}"


def _harmless(groups: Groups) -> str:
    """How often each thing happened, and the user's line at which it cost most."""
    parts = []
    for message, members in groups.items():
        if message.weight is Weight.HARMLESS:
            counted = [e for e in members if e.what != float64_work.CHOSE_EXACT] or members
            lines = {event.user_site for event in counted}
            busiest = formatting.short(counted[0].user_site)
            times = formatting.times(sum(event.count for event in counted))
            elsewhere = " and elsewhere" if len(lines) > 1 else ""
            parts.append(f"[{message.name}] {message.words} ({times}, at {busiest}{elsewhere})")
    return "; ".join(parts)
