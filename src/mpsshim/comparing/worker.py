"""One run of a script, in a process of its own: `python -m mpsshim.comparing.worker TASK`."""

import os
import pickle
import runpy
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from mpsshim.comparing import roles


def main(task: Path) -> None:
    program, request, run, folder = pickle.loads(task.read_bytes())
    if folder:  # a package in the folder may write beside itself
        sys.path[:] = map(folder.translate, sys.path)
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    own, ticks = os.getpid(), task.with_suffix(".ticks").open("ab", buffering=0)

    def finish() -> NoReturn:
        if os.getpid() == own:  # the script may have forked
            task.with_suffix(".outcome").write_bytes(pickle.dumps(run))
        os._exit(0)

    roles.play(lambda: _run(program), request, run, lambda step: ticks.write(b"."), finish)
    finish()


def _run(program: list[str]) -> None:
    """Do what `python` would with these arguments."""
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = program
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    threading._shutdown()  # type: ignore[attr-defined]  # waits for its threads, as an exit does


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
