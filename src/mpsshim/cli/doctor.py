"""`mpsshim doctor`: check the installation, each patch, and what the simulator assumes."""

import argparse
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from mpsshim.base import settings
from mpsshim.base.release import __version__
from mpsshim.cli import install_checks, subprocesses
from mpsshim.cli.doctor_text import Record, print_findings
from mpsshim.cli.listing import is_installed
from mpsshim.cli.output import print_wrapped
from mpsshim.patching.patch import Patch
from mpsshim.runtime import discovery, need


def main(options: argparse.Namespace) -> int:
    if not options.json:
        print_wrapped(
            "Checking; this can take a few minutes. Some checks crash a child process on purpose, so "
            'macOS may say that "Python quit unexpectedly". That does no harm.'
        )
        print(flush=True)
    findings = examine()
    if options.json:
        print(json.dumps(findings, indent=2))
    else:
        print_findings(findings)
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
    upgrades: list[Record] = []
    if system["mps"]:
        upgrades, _ = subprocesses.ask("upgrades", MPSSHIM="0")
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
        "upgrades": upgrades[0] if upgrades else {},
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
    keys = ("patch", "verdict", "without_patch", "with_patch")
    if not is_installed(patch):
        return dict(zip(keys, (patch.name, "not installed", None, None), strict=True))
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
    return dict(zip(keys, (patch.name, verdict, without, with_patch), strict=True))


def _assumptions() -> list[Record]:
    """Check what the simulator assumes. After an abort, a new child takes up the next case."""
    records: list[Record] = []
    while True:
        answers, death = subprocesses.ask("assumptions", str(len(records)), MPSSHIM="0")
        aborted = len(answers) % 2
        answers += [{"failure": death}] * aborted
        for case, outcome in zip(answers[::2], answers[1::2], strict=True):
            if outcome["failure"] is None:
                holds = case["may_pass"] or not case["assumed_to_fail"]
            else:
                holds = case["assumed_to_fail"]
            records.append({**case, **outcome, "holds": holds})
        if not aborted or records[-1]["name"] == "listed_kernels_exist":
            return records
