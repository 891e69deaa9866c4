"""What `mpsshim doctor` found, for people. `--json` has every detail."""

from typing import Any

from mpsshim.cli.output import print_heading, print_pairs, print_wrapped
from mpsshim.recording.messages import CHOOSE_DEVICE

Record = dict[str, Any]

_VERDICTS = {
    "fixed": "Working",
    "not needed": "Not needed here",
    "no probe": "Without a test",
    "not installed": "Library absent",
    "broken": "BROKEN",
}


def print_findings(findings: Record) -> None:
    system = findings["system"]
    _print_system(system, findings["activates"])
    if findings["probes"]:
        _print_probes(findings["probes"])
    if findings["assumptions"]:
        _print_assumptions(findings["assumptions"], system["simulated"])
    if findings["upgrades"]:
        _print_upgrades(findings["upgrades"])
    print()
    if not system["mps"]:
        print_wrapped(
            "PyTorch finds no Apple GPU here, so no patch was tried. On Linux, "
            "MPSSHIM_SIMULATE=1 provides a simulated one."
        )
    for problem in findings["problems"]:
        print_wrapped(problem, "PROBLEM:", indent=9)
    if not findings["problems"]:
        print_wrapped(f"Nothing is broken.{f' {CHOOSE_DEVICE}.' if system['mps'] else ''}")


def _print_system(system: Record, activates: bool) -> None:
    gpu = "a simulated one" if system.get("simulated") else "yes" if system["mps"] else "no"
    versions = [(key, value) for key, value in system.items() if isinstance(value, str)]
    print_wrapped("This computer")
    print_pairs([*versions, ("Apple GPU", gpu), ("MPSSHIM=1 works", "yes" if activates else "no")])


def _print_probes(probes: list[Record]) -> None:
    print_heading("Patches, each tried off and then on")
    names = {
        words: [probe["patch"] for probe in probes if probe["verdict"] == verdict]
        for verdict, words in _VERDICTS.items()
    }
    print_pairs([(words, ", ".join(found)) for words, found in names.items() if found])


def _print_assumptions(assumptions: list[Record], is_simulated: bool) -> None:
    where = "the simulator itself" if is_simulated else "this Mac"
    present = [a["name"] for a in assumptions if a["failure"]]
    print_heading(f"Faults of {where} without mpsshim, for a bug report")
    print_wrapped(", ".join(present) or "none", indent=2)
    wrong = [a for a in assumptions if not a["holds"]]
    held = len(assumptions) - len(wrong)
    print_heading(f"{held} of the simulator's {len(assumptions)} assumptions hold on {where}.")
    for a in wrong:
        outcome = f"fails with {a['failure']}" if a["failure"] else "works"
        print_wrapped(f"{a['name']} unexpectedly {outcome}", "  -", indent=4)
    if wrong:
        print_wrapped("Please send us the output of `mpsshim doctor --json`.")


def _print_upgrades(upgrades: dict[str, list[str]]) -> None:
    print_heading("What an upgrade would cure (each release includes the earlier ones)")
    print_pairs([(release, "; ".join(faults)) for release, faults in upgrades.items()])
