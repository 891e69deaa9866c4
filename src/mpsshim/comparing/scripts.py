"""Compare a script: each run is a process of its own, which nothing outlives."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mpsshim.comparing import folders, inquiry
from mpsshim.comparing.comparison import Comparison
from mpsshim.comparing.records import Request, Run

Progress = Callable[[str], None]

_LINES_SHOWN = 20


def compare(
    program: Sequence[str],
    steps: int | None,
    variables: dict[str, str],
    scratch: Path,
    folder: folders.Copy | None,
    progress: Progress,
) -> Comparison:
    """`program` is what would follow `python`."""
    numbers = itertools.count(1)
    environment = {"PYTHONHASHSEED": "0", **os.environ, **variables}  # sets keep their order
    for name in ("MPSSHIM_REPORT", "MPSSHIM_PARENT"):
        environment.pop(name, None)
    if folder:
        program = [folder.translate(word) for word in program]
        environment["PWD"] = str(folder.path)

    def runner(request: Request) -> Run:
        number = next(numbers)
        label = f"run {number}, on {request.describe()}"
        progress(label)
        if folder:
            folder.refresh()
        run = Run(scratch / f"run-{number}.steps")
        run.path.with_suffix(".task").write_bytes(pickle.dumps((program, request, run, folder)))
        variables = environment | request.variables
        return _execute(run, variables, folder, lambda step: progress(f"{label}: step {step}"))

    found = inquiry.inquire(runner, steps)
    if folder:  # name the user's files, and not their copies
        found.error = found.error and folder.translate_back(found.error)
        found.reason = found.reason and folder.translate_back(found.reason)
        hidden = found.found.hidden
        hidden |= {key: d._replace(site=folder.translate_back(d.site)) for key, d in hidden.items()}
        if difference := found.found.difference:
            found.found.difference = difference._replace(
                site=folder.translate_back(difference.site)
            )
    return found


def _execute(
    run: Run, variables: dict[str, str], folder: folders.Copy | None, on_step: Callable[[int], None]
) -> Run:
    log, ticks, outcome = (run.path.with_suffix(s) for s in (".log", ".ticks", ".outcome"))
    ticks.touch()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", run.path.with_suffix(".task")],
            cwd=folder.path if folder else None,
            env=variables,
            stdin=subprocess.PIPE,  # the worker ends when this closes, even if we are killed
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
            if taken := ticks.stat().st_size:
                on_step(taken)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    last = log.read_text("utf-8", "replace").splitlines()[-_LINES_SHOWN:]
    if outcome.exists():
        finished: Run = pickle.loads(outcome.read_bytes())
        if finished.error and "\nSystemExit" in finished.error:  # it has said why by itself
            finished.error = "\n".join([*last, finished.error.splitlines()[-1]])
        return finished
    status = process.returncode
    how = (
        f"was killed by {signal.Signals(-status).name}"
        if status < 0
        else f"exited with status {status}"
    )
    return dataclasses.replace(run, error="\n".join([*last, f"The process {how}."]))
