"""The private torch names that let a dispatch mode run higher-order ops such as `torch.cond`."""

from mpsshim.pytorch.internals import _find, _place

HIGHER_ORDER_DISPATCH = _place("dispatch modes", "_ops:HigherOrderOperator.dispatch")
count_modes = _find("dispatch modes", ":_C._len_torch_dispatch_stack")
