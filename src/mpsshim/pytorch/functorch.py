"""The private torch names of `torch.func`'s transforms, looked up as in `internals.py`."""

from torch import Tensor

from mpsshim.pytorch.internals import Part, find, is_transforming, place

PART: Part = "exact float64 in torch.func"

# Runs the function of a `vmap`, on its flattened arguments.
FLAT_VMAP = place("vmap", "_functorch.vmap:_flat_vmap")
# Each puts a transform's wrapper on its first argument, or takes one off.
WRAPS_AND_UNWRAPS = [
    place(PART, f"{module}:{name}")
    for module, names in {
        "_functorch.eager_transforms": (
            *("_wrap_for_grad", "_unwrap_for_grad"),
            *("_wrap_functional_tensor", "_unwrap_functional_tensor"),
        ),
        "_functorch.vmap": ("_add_batch_dim", "_remove_batch_dim"),
        "_functorch.autograd_function": ("_wrap_for_grad", "_unwrap_for_grad", "_add_batch_dim"),
        "": ("_C._functorch.unwrap_if_dead", "_C._functorch._unwrap_batched"),
    }.items()
    for name in names
]
# Takes the wrappers of finished transforms off a tuple of arguments, for `Function.apply`.
UNWRAP_DEAD = place(PART, "_functorch.utils:unwrap_dead_wrappers")
# The operator that stands for `Function.apply`.
CUSTOM_FUNCTION_CALL = find(PART, "_functorch.autograd_function:custom_function_call")
# Called as (operator, args, kwargs): gives an operator to the innermost transform.
dispatch_to_transform = find(PART, "_functorch.pyfunctorch:dispatch_functorch")
_is_batched = find(PART, ":_C._functorch.is_legacy_batchedtensor", lambda t: False)


def may_have_transform_state(t: Tensor) -> bool:
    """Whether `t` may carry what `detach` would drop or refuse, and `requires_grad` does not show.

    That is a tangent, an outer level's history, or the batch dimension of `vectorize=True`.
    """
    return is_transforming() or bool(_is_batched(t))
