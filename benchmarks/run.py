"""Measure what the shim costs: `python benchmarks/run.py [SECTION ...]`. Prints Markdown.

Without a Mac this runs on the simulator, whose kernels are the CPU's. The figures are then the
shim's overhead and its transfers, and say nothing of GPU speed.
"""

import collections
import contextlib
import importlib.util
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ON_A_MAC = sys.platform == "darwin"
RESTARTS, ROUNDS = 3, 12
STEPS_COUNTED = 10  # as in launch_bound.py
ORDER = random.Random(0)
FALLBACK = {"PYTORCH_ENABLE_MPS_FALLBACK": "1"}
# glibc would otherwise hand large blocks back and fault them in again, which swamps a copy.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
CONTENDERS = {
    "by hand": ("by hand", {}),
    "mpsshim": ("as is", {"MPSSHIM": "1"}),
    "`exact`": ("as is", {"MPSSHIM": "1", "MPSSHIM_FLOAT64": "exact"}),
    "`device_align` on": ("as is", {"MPSSHIM": "1", "MPSSHIM_DEVICE_ALIGN": "1"}),
    "`cuda` on": ("as is", {"MPSSHIM": "1", "MPSSHIM_CUDA": "1"}),
    "`heal` on": ("as is", {"MPSSHIM": "1", "MPSSHIM_HEAL": "1"}),
    "`verify` on": ("as is", {"MPSSHIM": "1", "MPSSHIM_VERIFY": "1"}),
    "Fallback variable": ("as is", FALLBACK),
}


def environment(**variables):
    plain = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("MPSSHIM", "PYTORCH_ENABLE", "PYTHONDONT"))
    }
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
def worker(kind, script="steps.py", **variables):
    """Yields a function that asks a long-lived process about a case."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, HERE / script, kind]
    with subprocess.Popen(command, env=environment(**KEEP_MEMORY, **variables), **pipes) as process:

        def ask(question, case=None):
            print(json.dumps([question, case]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def timed_in_turns(contenders, rounds, script="steps.py"):
    """Each case's times, by contender. A round times every contender once, in a random order.

    A process's memory layout is worth a percent or two, so all are started afresh several times.
    """
    times = collections.defaultdict(lambda: collections.defaultdict(list))
    for _ in range(RESTARTS):
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(worker(kind, script, **variables))
                for name, (kind, variables) in contenders.items()
            }
            for case, _ in itertools.product(workers["by hand"]("cases"), range(rounds)):
                for name in ORDER.sample(list(workers), len(workers)):
                    times[case][name].append(workers[name]("seconds", case))
    return times


def counted(kind, variables):
    """The instructions in one step of each launch-bound case."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/counter.so"
        subprocess.run(["cc", "-shared", "-fPIC", HERE / "counter.c", "-o", library], check=True)
        options = (
            "-q",
            "--tool=callgrind",
            "--instr-atstart=no",
            f"--callgrind-out-file={folder}/n",
        )
        command = ["valgrind", *options, sys.executable, HERE / "launch_bound.py", kind, library]
        subprocess.run(command, env=environment(PYTHONHASHSEED="0", **variables), check=True)
        dumps = "".join(path.read_text() for path in Path(folder).glob("n.*"))
    found = re.findall(r"Client Request: (.*)$(?s:.*?)^totals: (\d+)", dumps, re.MULTILINE)
    return {case: int(total) / STEPS_COUNTED for case, total in found}


def instructions():
    if not shutil.which("valgrind"):
        return print("\nCounting instructions needs valgrind.")
    contenders = {name: CONTENDERS[name] for name in ("by hand", "mpsshim")}
    by_hand, shim = itertools.starmap(counted, contenders.values())
    times = timed_in_turns(contenders, 60, "launch_bound.py")
    table("Launch-bound step", "Instructions by hand", "mpsshim", "Time by hand", "mpsshim")
    for case, found in times.items():
        base = found["by hand"]
        counts = (f"{by_hand[case] / 1e6:.2f} M", f"{shim[case] / by_hand[case]:.3f}x")
        row(
            case, *counts, f"{statistics.median(base) * 1e6:.0f} µs", _ratio(found["mpsshim"], base)
        )


def steps():
    times = timed_in_turns(CONTENDERS, ROUNDS)
    table("Step", "By hand", *list(CONTENDERS)[1:])
    for case, found in times.items():
        base = found["by hand"]
        ratios = (_ratio(found[name], base) for name in list(CONTENDERS)[1:])
        row(case, f"{statistics.median(base) * 1e6:.0f} µs", *ratios)
    if ON_A_MAC:
        with worker("as is", MPSSHIM="1", OMP_NUM_THREADS=str(os.cpu_count())) as ask:
            gain = ask("seconds", "large cpu") / ask("seconds", "large mps")
            print(f"\nA large step is {gain:.1f}x as fast as on the CPU.")


def _ratio(times, base):
    if None in times:
        return "fails"
    return f"{statistics.median(t / b for t, b in zip(times, base, strict=True)):.3f}x"


def waits():
    if ON_A_MAC:
        return  # only the simulator counts them
    names = ("by hand", "Fallback variable", "mpsshim", "`heal` on", "`verify` on")
    found = collections.defaultdict(list)
    for kind, variables in map(CONTENDERS.get, names):
        with worker(kind, **variables) as ask:
            for case in ask("cases"):
                if "CPU" not in case:
                    found[case].append(ask("waits", case))
    table("Waits, and copies, in a step", *names)
    for case, counts in found.items():
        row(case, *("{}, {}".format(*pair) if pair else "fails" for pair in counts))


def exact():
    table("Exact float64", "Measured")
    for cells in python(HERE / "exact.py", MPSSHIM="1", MPSSHIM_FLOAT64="exact").items():
        row(*cells)


def sparse():
    table('A sparse minibatch, against `.to_dense().to("mps")`', "Measured")
    for cells in python(HERE / "sparse.py", MPSSHIM="1", **KEEP_MEMORY).items():
        row(*cells)


def ddp():
    table("A step of DistributedDataParallel on two ranks", "Measured")
    for cells in python(HERE / "ddp.py", MPSSHIM="1").items():
        row(*cells)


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


def compare():
    table("`mpsshim.compare`", "Measured")
    for width, batch in ((64, 32), (256, 256), (1024, 256)):
        label = f"A step of an MLP of width {width} and batch {batch}, against the CPU"
        row(label, python(HERE / "compare.py", "cost", width, batch, **KEEP_MEMORY))
    for width, steps in ((64, 100), (64, 1000), (640, 100)):
        peak, kept = python(HERE / "compare.py", "memory", width, steps)
        row(f"Width {width}, {steps} steps", f"peak {peak:.0f} MiB; {kept} bytes kept of a step")


def faults():
    if ON_A_MAC:
        return  # they are planted in the simulator
    table("Workload", "Smallest fault caught")
    names = "cell2location scvi_sparse sbi_npe sbi_vi nflows neuralprocesses deepsensor geometric"
    for name in (*names.split(), "lightning", "gradscaler_vae"):
        size = python(HERE / "compare.py", "smallest", name, MPSSHIM_SIMULATE_NOISE="1")
        row(name, f"{size * 100:g}%" if size else "none")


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


SECTIONS = {
    section.__name__: section
    for section in (
        start_up,
        instructions,
        steps,
        waits,
        exact,
        sparse,
        ddp,
        memory,
        compare,
        faults,
        transfers,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no section is called {unknown.pop()}; there are: {', '.join(SECTIONS)}")
    print("On this Mac's GPU." if ON_A_MAC else "On the simulator: overhead only, not GPU speed.")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
