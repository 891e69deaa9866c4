"""Let PyYAML dump a wrapped function, as Lightning does with one among the hyperparameters."""

from typing import Any

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Handle
from mpsshim.patching.shared_edits import shared


@shared
def install(edits: Edits) -> None:
    """PyYAML knows functions by their exact type, and cannot read a recipe that is only a name."""

    def register(module: Any) -> None:
        edits.put(module.Representer.yaml_multi_representers, Handle, _represent)

    edits.when_imported("yaml.representer", register)


def _represent(dumper: Any, handle: Handle) -> Any:
    return dumper.represent_data(handle.__wrapped__)
