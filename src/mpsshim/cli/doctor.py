"""`mpsshim doctor`: check the installation, each patch, and what the simulator assumes."""

import argparse
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mpsshim.base import settings
from mpsshim.base.release import __version__
from mpsshim.cli import install_checks, subprocesses
from mpsshim.cli.listing import is_installed
from mpsshim.cli.output import print_table
from mpsshim.patching.patch import Patch
from mpsshim.runtime import discovery, need

Record = dict[str, Any]


def main(options: argparse.Namespace) -> int:
    findings = examine()
    if options.json:
        print(json.dumps(findings, indent=2))
    else:
        _print(findings)
    return 1 if findings["problems"] else 0


def examine() -> Record:
    patches, broken = discovery.discover()
    answers, death = subprocesses.ask("device", MPSSHIM="0")
    system = {
        "mpsshim": __version__,
        "python": platform.python_version(),
        "machine": f"{platform.machine()}{' under Rosetta' if _is_translated() else ''}",
        **(answers[0] if answers else {"mps": False}),
        **{p.package: need.version_of(p) for p in patches.values() if p.package != "torch"},
    }
    activation = install_checks.activation_problem()
    problems = [
        death and f"torch does not load: {death}",
        activation,
        install_checks.sitecustomize_problem(),
    ]
    problems += [_device_problem(system), *(f"{name}: {why}" for name, why in broken.items())]
    probes: list[Record] = []
    assumptions: list[Record] = []
    if system["mps"]:
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            pending = pool.submit(_assumptions)
            probes = list(pool.map(_probe, patches.values()))
            assumptions = pending.result()
    problems += [
        f"{p['patch']} does not work: {p['with_patch']}" for p in probes if p["verdict"] == "broken"
    ]
    return {
        "system": system,
        "activates": activation is None,
        "probes": probes,
        "assumptions": assumptions,
        "problems": [problem for problem in problems if problem],
    }


def _is_translated() -> bool:
    if sys.platform != "darwin":
        return False
    command = ["/usr/sbin/sysctl", "-n", "sysctl.proc_translated"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() == "1"


def _device_problem(system: Record) -> str | None:
    if "Rosetta" in system["machine"]:
        return "this Python is an Intel build running under Rosetta; install an arm64 one"
    if system["mps"]:
        return None
    if sys.platform == "darwin":
        return "torch finds no MPS device; it needs a newer macOS, or an older torch"
    if settings.switch("MPSSHIM_SIMULATE"):
        return "the simulator did not start; `python -c 'import torch'` prints why"
    return None


def _probe(patch: Patch) -> Record:
    """Run a patch's probe with all patches off, then with this one alone."""
    if not is_installed(patch):
        return {
            "patch": patch.name,
            "verdict": "not installed",
            "without_patch": None,
            "with_patch": None,
        }
    alone = {settings.variable_of(name): "off" for name in discovery.discover().patches}
    alone[settings.variable_of(patch.name)] = "on" if patch.default == "off" else "auto"
    outcomes = []
    for variables in ({"MPSSHIM": "0"}, {"MPSSHIM": "1", **alone}):
        answers, death = subprocesses.ask("probe", patch.name, **variables)
        outcomes.append(death or (answers[0] or "passes" if answers else "no probe"))
    without, with_patch = outcomes
    verdict = "not needed" if without == "passes" else "fixed"
    if with_patch != "passes":
        verdict = "no probe" if with_patch == "no probe" else "broken"
    return {
        "patch": patch.name,
        "verdict": verdict,
        "without_patch": without,
        "with_patch": with_patch,
    }


def _assumptions() -> list[Record]:
    """Check what the simulator assumes. After an abort, a new child takes up the next case."""
    records: list[Record] = []
    while True:
        answers, death = subprocesses.ask("assumptions", str(len(records)), MPSSHIM="0")
        aborted = len(answers) % 2
        answers += [{"failure": death}] * aborted
        for case, outcome in zip(answers[::2], answers[1::2], strict=True):
            holds = case["assumed_to_fail"] == (outcome["failure"] is not None)
            records.append({**case, **outcome, "holds": holds})
        if not aborted or records[-1]["name"] == "listed_kernels_exist":
            return records


def _print(findings: Record) -> None:
    system = {**findings["system"], "MPSSHIM=1 activates": findings["activates"]}
    words = {True: "yes", False: "no", None: "none"}
    print_table(
        "System", ("", ""), [(key, words.get(value, value)) for key, value in system.items()]
    )
    if findings["probes"]:
        rows = [
            (p["patch"], p["verdict"], (p["without_patch"] or "")[:110], p["with_patch"] or "")
            for p in findings["probes"]
        ]
        print_table("Probes", ("patch", "verdict", "all patches off", "this patch on"), rows)
    else:
        print("No MPS device, so no probes ran. MPSSHIM_SIMULATE=1 provides a simulated one.")
    if findings["assumptions"]:
        _print_assumptions(findings["assumptions"], system["simulated"])
    for problem in findings["problems"]:
        print(f"PROBLEM: {problem}")
    if not findings["problems"]:
        print("Nothing is broken.")


def _print_assumptions(assumptions: list[Record], is_simulated: bool) -> None:
    where = "the simulator itself" if is_simulated else "this Mac"
    present = [(a["name"], a["failure"][:110]) for a in assumptions if a["failure"]]
    print_table(f"Faults of {where}, without mpsshim", ("fault", "what happened"), present)
    wrong = [a for a in assumptions if not a["holds"]]
    held = len(assumptions) - len(wrong)
    print(f"{held} of the simulator's {len(assumptions)} assumptions hold on {where}.")
    for a in wrong:
        assumed = "fail" if a["assumed_to_fail"] else "work"
        print(f"  {a['name']}: assumed to {assumed}; {a['failure'] or 'works'}")
