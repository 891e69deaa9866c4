"""The built-in patches. Each one's code is loaded only when it is to be applied."""

from mpsshim.patches.built_in import BUILT_IN as BUILT_IN
