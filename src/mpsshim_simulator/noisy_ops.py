"""The ops that round differently from the CPU while the noise is on.

IEEE 754 fixes the result of one addition, multiplication, division or square root, so those are not
here. Attention, recurrent layers and most losses are made of ops that are.
"""

_PRODUCTS = """
    mm bmm addmm addbmm baddbmm addmv addr dot vdot linear convolution _convolution _cdist_forward
    linalg_cholesky_ex linalg_inv_ex linalg_solve_triangular triangular_solve _linalg_solve_ex
"""
_SUMS = """
    sum nansum mean prod var std var_mean std_mean trace norm linalg_vector_norm renorm
    cumsum cumprod _logcumsumexp index_add scatter_add embedding_dense _embedding_bag
    _embedding_bag_dense _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit batch_norm
    _batch_norm_with_update _fused_rms_norm _weight_norm_interface
    avg_pool2d avg_pool3d _adaptive_avg_pool2d adaptive_avg_pool2d
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
"""
_SPECIAL_FUNCTIONS = """
    exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy special_xlog1py pow rsqrt hypot
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc
    erf erfc erfinv lgamma digamma polygamma igamma igammac i0 special_i0e special_i1 special_i1e
    special_entr special_erfcx special_zeta
    sigmoid logit log_sigmoid log_sigmoid_forward softplus gelu silu mish elu glu
"""


def table() -> dict[str, bool]:
    """Each name, with its in-place and backward forms, and whether the op adds up terms."""
    families = ((_PRODUCTS, True), (_SUMS, True), (_SPECIAL_FUNCTIONS, False))
    return {
        f"aten::{name}{form}": adds_terms
        for names, adds_terms in families
        for name in names.split()
        for form in ("", "_", "_backward")
    }
