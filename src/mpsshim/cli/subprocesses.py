"""Fresh interpreters, in which the command line does everything that could crash."""

import json
import os
import signal
import subprocess
import sys
from typing import Any

MARK = "mpsshim-result "
_TIMEOUT = 600


def environment(**variables: str) -> dict[str, str]:
    """A child's environment: this one, with the simulator's settings but none of the shim's."""

    def is_kept(name: str) -> bool:
        ours = name.startswith("MPSSHIM") and not name.startswith("MPSSHIM_SIMULATE")
        return not ours and name != "PYTORCH_ENABLE_MPS_FALLBACK"

    return {**{k: v for k, v in os.environ.items() if is_kept(k)}, **variables}


def ask(question: str, *arguments: str, **variables: str) -> tuple[list[Any], str | None]:
    """The answers of a function in `doctor_worker.py`, and how the child died if it did."""
    command = [sys.executable, "-m", "mpsshim.cli.doctor_worker", question, *arguments]
    try:
        done = subprocess.run(
            command,
            env=environment(**variables),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return [], f"no answer in {_TIMEOUT} s"
    lines = done.stdout.splitlines()
    answers = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
    if done.returncode == 0:
        return answers, None
    last = (done.stderr.strip().splitlines() or [""])[-1]
    if done.returncode < 0:
        return answers, f"native abort ({signal.Signals(-done.returncode).name}): {last}"
    return answers, f"exit status {done.returncode}: {last}"
