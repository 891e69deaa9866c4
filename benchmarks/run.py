"""Measure what the shim costs: `python benchmarks/run.py [SECTION ...]`. Prints Markdown.

Without a Mac this runs on the simulator, whose kernels are the CPU's. The figures are then the
shim's overhead and its transfers, and say nothing of GPU speed.
"""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
ON_A_MAC = sys.platform == "darwin"
ROUNDS = 60
FALLBACK = {"PYTORCH_ENABLE_MPS_FALLBACK": "1"}
# glibc would otherwise hand large blocks back and fault them in again, which swamps a copy.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def environment(**variables):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MPSSHIM", "PYTORCH_ENABLE"))}
    plain |= {"OMP_NUM_THREADS": "1", "MPSSHIM_LOG": "quiet"}
    return plain | ({} if ON_A_MAC else {"MPSSHIM_SIMULATE": "1"}) | variables


def python(*words, **variables):
    command = [sys.executable, *map(str, words)]
    return json.loads(subprocess.check_output(command, env=environment(**variables)))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def table(*header):
    print()
    row(*header)
    row(*["---"] * len(header))


def start_up():
    table("Start-up", "Measured")
    # Python runs a .pth file twice in a virtual environment.
    code = f"""if True:
        import site, time
        started = time.perf_counter()
        for _ in range(2): site.addpackage({sysconfig.get_path("purelib")!r}, "mpsshim.pth", set())
        print(time.perf_counter() - started)"""
    source = str(Path(importlib.util.find_spec("_mpsshim_boot").origin).parent)
    for label, value in (("`MPSSHIM` unset", ""), ("`MPSSHIM=1`, torch never imported", "1")):
        settings = {"MPSSHIM": value, "MPSSHIM_SIMULATE": "", "PYTHONPATH": source}
        times = [python("-S", "-c", code, **settings) for _ in range(21)]
        row(f"Interpreter start, {label}", f"{statistics.median(times) * 1000:.2f} ms added")
    timed = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    pairs = [
        [python("-c", timed.format(m)) for m in ("torch", "mpsshim, torch")] for _ in range(21)
    ]
    ratio = statistics.median(both / alone for alone, both in pairs)
    alone = statistics.median(alone for alone, _ in pairs)
    row("`import mpsshim, torch` against `import torch`", f"{ratio:.3f}x of {alone:.2f} s")


@contextlib.contextmanager
def worker(kind, **variables):
    """Yields a function that times one block of a case in a long-lived process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, HERE / "steps.py", kind]
    with subprocess.Popen(command, env=environment(**KEEP_MEMORY, **variables), **pipes) as process:

        def ask(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def steps():
    """Each round times every contender once, in turn; a figure is the median of the rounds' ratios.

    The baseline and the shim share a process, in which the patches are undone and applied again.
    """
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(worker("shim"))
        others = [stack.enter_context(worker("plain", **FALLBACK))]
        if importlib.util.find_spec("mpsify"):
            others.append(stack.enter_context(worker("mpsify")))
        table("Work", "Baseline", "mpsshim", "Fallback variable", "mpsify")
        for case, label, opt_in in ours("cases"):
            contenders = [(ours, case, "by hand"), (ours, case, opt_in or "defaults")]
            contenders += [(other, case, "as is") for other in others if not opt_in]
            rounds = []
            for number in range(ROUNDS):
                order = contenders[:: 1 if number % 2 else -1]
                times = [ask(*request) for ask, *request in order]
                rounds.append(times[:: 1 if number % 2 else -1])
            base, *rest = zip(*rounds, strict=True)
            cells = [_ratio(times, base) for times in rest]
            row(label, f"{statistics.median(base) * 1e6:.0f} µs", *(cells + ["-"] * 2)[:3])
        if ON_A_MAC:
            cpu, gpu = (ours(f"large {device}", "defaults") for device in ("cpu", "mps"))
            print(
                f"\nA large transformer step is {cpu / gpu:.1f}x as fast on MPS as on one CPU thread."
            )


def _ratio(times, base):
    if None in times:
        return "fails"
    return f"{statistics.median(t / b for t, b in zip(times, base, strict=True)):.3f}x"


def memory():
    table("Memory", "Measured")
    for layers in (8, 80):
        by_hand, shim = (
            python(HERE / "memory.py", "move", layers, MPSSHIM=on, MALLOC_MMAP_THRESHOLD_="65536")
            for on in "01"
        )
        row(
            f"Peak, moving a float64 model of {layers} tensors of 8 MiB",
            f"{shim:+.0f} MiB; by hand {by_hand:+.0f} MiB",
        )
    growth = python(HERE / "memory.py", "repeat", 1_000_000, MPSSHIM="1")
    row("Growth over a million narrowings", f"{growth:.1f} MiB")


def transfers():
    if ON_A_MAC:
        return  # only the simulator counts them
    theirs = python(HERE / "transfers.py", MPSSHIM="0", **FALLBACK)
    ours = python(
        HERE / "transfers.py", MPSSHIM="1", MPSSHIM_KERNEL_BUGS="0", MPSSHIM_KERNEL_LIMITS="0"
    )
    missing = [op for op in theirs if theirs[op]["trips"] and op in ours]
    more = [op for op in missing if ours[op]["transfers"] > theirs[op]["transfers"]]
    stay = [op for op in missing if not ours[op]["trips"]]
    totals = [sum(counts[op]["transfers"] for op in missing) for counts in (ours, theirs)]
    table("OpInfo entries that need a missing op", "Measured")
    row("Entries", str(len(missing)))
    row("With more transfers than under the fallback variable", ", ".join(more) or "none")
    row(
        "That stay on the device, forward and backward",
        f"{len(stay)} ({len(stay) / len(missing):.0%})",
    )
    row("Transfers in all, inputs included", f"{totals[0]}, against {totals[1]}")


SECTIONS = {section.__name__: section for section in (start_up, steps, memory, transfers)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no section is called {unknown.pop()}; there are: {', '.join(SECTIONS)}")
    print("On this Mac's GPU." if ON_A_MAC else "On the simulator: overhead only, not GPU speed.")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
