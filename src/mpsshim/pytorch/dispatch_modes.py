"""The private torch names that let a dispatch mode run higher-order ops such as `torch.cond`."""

from mpsshim.pytorch.internals import LightDispatchMode, place

HIGHER_ORDER_DISPATCH = place("dispatch modes", "_ops:HigherOrderOperator.dispatch")
CAN_COMPILE_UNDER_A_MODE = hasattr(LightDispatchMode, "ignore_compile_internals")
