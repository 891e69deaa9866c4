"""The wrappers that hosted tensors need in the rest of torch. They go on when `exact` is selected."""

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted import (
    autograd,
    bypasses,
    compiling,
    hooks,
    members,
    optimizers,
    scripts,
    transforms,
)
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import compiler, functorch, internals


def install_when_needed(edits: Edits) -> None:
    for part in (compiler.PART, functorch.PART):
        internals.optional(edits, part)  # so that `status()` names a lost one before it is needed
    edits.stays = True  # hosted tensors may be alive inside `mpsshim.disabled()`
    modes.prepare()
    edits.when(facts.EXACT_WAS_SELECTED, _install)


def ensure() -> None:
    """Be ready for a hosted tensor that is about to be made."""
    facts.HOSTED.establish()


def _install(edits: Edits) -> None:
    later = edits.dormant_until(facts.HOSTED)
    later.optional("exact float64 in modules and constructors", bypasses.install)
    later.optional("exact float64 in fused optimizers", optimizers.install)
    # The first hosted tensor can be made inside one of these calls.
    edits.optional("exact float64 in custom functions", autograd.install)
    edits.optional("exact float64 in hooks", hooks.install)
    edits.optional("exact float64 in TorchScript", scripts.install)
    edits.optional("exact float64 in torch.compile", compiling.install)
    edits.optional("exact float64 in torch.func", transforms.install)


# No patch owns the class: its tensors outlive them all.
Edits("hosted tensors").when(facts.EXACT_WAS_SELECTED, lambda edits: members.install())
