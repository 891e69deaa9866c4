"""The private torch name that lets a dispatch mode run higher-order ops such as `torch.cond`."""

from mpsshim.pytorch.internals import place

HIGHER_ORDER_DISPATCH = place("dispatch modes", "_ops:HigherOrderOperator.dispatch")
