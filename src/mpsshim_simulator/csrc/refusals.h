// The errors with which MPS refuses a dtype, a shape, or operands on different devices.
#pragma once

#include <set>

#include "aborts.h"

namespace {

bool is_double_precision(c10::ScalarType t) { return t == at::kDouble || t == at::kComplexDouble; }

void refuse_float64(bool refused) {
  TORCH_CHECK_TYPE(!refused, "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                             "support float64. Please use float32 instead.");
}

bool is_unknown_float8(c10::ScalarType t) {
  if (!c10::isFloat8Type(t)) return false;
  if (t == at::kFloat8_e4m3fn) return torch_version < Version(2, 15);
  return torch_version < Version(2, 16) || std::string_view(c10::toString(t)) != "Float8_e8m0fnu";
}

// complex128 and float8 can be allocated and copied byte for byte; the first kernel refuses those that MPS lacks.
void check_computable(c10::ScalarType t) {
  refuse_float64(t == at::kDouble);
  TORCH_CHECK_TYPE(t != at::kComplexDouble && !is_unknown_float8(t), "Trying to convert ", t,
                   " to the MPS backend but it does not have support for that dtype.");
  if (macos_version >= Version(14, 0) || torch_version > Version(2, 8)) return;
  TORCH_CHECK_TYPE(t != at::kBFloat16, "MPS BFloat16 is only supported on MacOS 14 or newer");
  TORCH_CHECK_TYPE(!c10::isComplexType(t), "MPS complex types are only supported on MacOS 14.0 or newer.");
}

void check_allocation(c10::ScalarType t, size_t dims) {
  refuse_float64(t == at::kDouble || (t == at::kComplexDouble && torch_version >= Version(2, 12)));
  TORCH_CHECK(dims <= 16, "MPS supports tensors with dimensions <= 16, but got ", dims, ".");
}

// Kernels that hand a CPU pointer to Metal. Before torch 2.6 no kernel written in Metal checks for one.
bool lacks_device_check(const std::string& op) {
  if (op == "aten::linalg_cross") return torch_version < Version(2, 6);
  return op == "aten::linalg_solve_triangular" || op == "aten::triangular_solve" || op == "aten::_linalg_solve_ex";
}

const std::set<std::string> kAssertsIsMps = {
    "aten::addmv", "aten::addmv_", "aten::baddbmm", "aten::baddbmm_", "aten::addbmm", "aten::addbmm_",
    "aten::addr",  "aten::addr_",  "aten::isin",    "aten::huber_loss", "aten::binary_cross_entropy"};

// Refuses a CPU operand. A Mac has no common device check, so each family of kernels has its own message.
[[noreturn]] void refuse_mixed(const c10::OperatorHandle& op, const std::string& arg) {
  const std::string& name = op.schema().name();
  if (lacks_device_check(name)) die(SIGSEGV, name + " gave Metal its CPU operand " + arg);
  const std::string checked = name == "aten::isin" ? "elements.is_mps() && test_elements" : arg;
  TORCH_CHECK(!kAssertsIsMps.count(name), "Expected ", checked, ".is_mps() to be true, but got false.  (Could this error "
              "message be improved?  If so, please report an enhancement request to PyTorch.)");
  const bool conv = name == "aten::convolution" || name == "aten::_convolution";
  TORCH_CHECK(name != "aten::linear", "Tensor for argument ", arg, " is on cpu but expected on mps");
  TORCH_CHECK(!conv || arg != "input", "slow_conv2d_forward_mps: input(device='cpu') and weight(device=mps:0')  "
                                       "must be on the same device");
  TORCH_CHECK(!conv || torch_version < Version(2, 16), "Expected all tensors to be on the same device, but got ", arg,
              " is on cpu, different from other tensors on mps:0");
  TORCH_CHECK(!conv, "Input type (MPSFloatType) and ", arg, " type (torch.FloatTensor) should be the same");
  TORCH_CHECK(arg != "self" || name != "aten::index",
              "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  TORCH_CHECK(name != "aten::cat" || torch_version > Version(2, 9),
              "torch.cat(): all input tensors must be on the same device. Received mps:0 and cpu");
  TORCH_CHECK(name != "aten::index_select" || torch_version < Version(2, 14), "Passed CPU tensor to MPS op");
  TORCH_CHECK(!op.hasTag(at::Tag::pointwise) && name != "aten::cat" && name != "aten::_index_put_impl_",
              "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!");
  TORCH_CHECK(false, "Placeholder storage has not been allocated on MPS device!");
}

}  // namespace
