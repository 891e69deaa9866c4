"""Tell whether a node of autograd's graph made a hosted tensor, of which C++ keeps no trace.

Each copy into or out of hosting marks its node. Any other node is hosted if one of its inputs is.
"""

from typing import Any

from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted

_KEY = "mpsshim_is_hosted"  # in a node's metadata


def marked(copy: Tensor, is_hosted: bool) -> Tensor:
    """Note which side a new copy is on."""
    if (node := copy.grad_fn) is not None:
        node.metadata[_KEY] = is_hosted  # type: ignore[index]
    return copy


def is_hosted(node: Any) -> bool:
    """Whether those of a node's results that are on the CPU are hosted."""
    waiting = [node]
    while waiting:  # no recursion: a graph may be deeper than Python's stack
        last = waiting[-1]
        if last is None or _KEY in last.metadata or hasattr(last, "variable"):
            waiting.pop()
            continue
        known = {before: _known(before) for before, _ in last.next_functions}
        if any(known.values()) or None not in known.values():
            last.metadata[_KEY] = any(known.values())
        else:
            waiting += (before for before, answer in known.items() if answer is None)
    return bool(_known(node))


def _known(node: Any) -> bool | None:
    if node is None:
        return False
    if hasattr(node, "variable"):  # a leaf, which may move at any time
        return isinstance(node.variable, Hosted)
    answer: bool | None = node.metadata.get(_KEY)
    return answer
