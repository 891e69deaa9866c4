// Kernels written by hand, for the ops that no CPU kernel can serve.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>

#include "async_copies.h"
#include "faults.h"
#include "host_views.h"
#include "memory.h"
#include "noise.h"
#include "races.h"
#include "refusals.h"

namespace {

// As many elements as a view has, from its start on and whatever its strides.
Tensor in_storage_order(const Tensor& t) {
  const int64_t stored = t.storage().nbytes() / t.element_size() - t.storage_offset();
  return t.as_strided({std::min(stored, t.numel())}, {1});
}

// Copies to, from or within the device.
Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  KernelScope scope;
  const Turn turn;
  async_copies.finish();
  const bool crosses = self.is_mps() != source.is_mps(), casts = self.scalar_type() != source.scalar_type();
  if (self.is_meta()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (casts && source.is_mps()) {  // a cast runs on the GPU, unless the source is on the CPU
    if (self.is_cpu() && is_double_precision(self.scalar_type()) && torch_version >= Version(2, 14)) {
      TORCH_CHECK(torch_version == Version(2, 14), "Undefined type ", self.scalar_type());
      return self;  // 2.14 reports nothing and writes nothing
    }
    check_computable(source.scalar_type());
    check_computable(self.scalar_type());
  }
  ++(crosses ? transfers : kernels);
  if (crosses && !non_blocking && self.numel()) ++waits;
  const auto fault = crosses && source.is_mps() ? fault_of("aten::copy_", {self, source, non_blocking}) : "";
  HostViews views;
  Tensor to = self.is_mps() ? views.to_host(self) : self, from = source.is_mps() ? views.to_host(source) : source;
  if (fault == "ignore_strides") to = in_storage_order(to), from = in_storage_order(from);
  to.copy_(from);
  if (fault == "overwrites_source") from.zero_();
  if (non_blocking && crosses && !casts && self.is_mps() && async_copy_switch && *async_copy_switch)
    async_copies.add(source, self);
  return self;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  check_allocation(c10::dtype_or_default(dtype), size.size());
  return at::detail::empty_generic(size, &allocator, kMpsKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  refuse_float64(c10::dtype_or_default(dtype) == at::kDouble);
  return at::detail::empty_strided_generic(size, stride, &allocator, kMpsKeys, c10::dtype_or_default(dtype));
}

// Makes a strided view. The CPU kernel cannot serve: in older releases it refuses mps tensors.
Tensor as_strided(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<int64_t> offset) {
  auto out = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(t.storage()), t.key_set(),
                                                      t.dtype());
  at::native::setStrided(out, size, stride, offset.value_or(t.storage_offset()));
  return out;
}

// `linear` and `max_pool2d` have kernels on a Mac, and with them backward ops that the CPU lacks.
std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                                   std::array<bool, 3> wanted) {
  KernelScope scope;
  TORCH_CHECK(grad.is_mps() && input.is_mps(), "_mps_linear_backward: grad_output and input needs to be mps layout");
  TORCH_CHECK(weight.is_mps(), "mps_linear_backward: weight needs to be mps layout");
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::linear_backward", "");
  const Stack args{input, grad, weight, c10::List<bool>({wanted[0], wanted[1], wanted[2]})};
  const Call call{op.schema(), args};
  const auto fault = fault_of(call);
  ++kernels;
  async_copies.finish();
  HostViews views;
  const Noise noise(call);
  const auto deliver = [&](const Tensor& gradient) {
    noise.add_to(gradient);
    if (fault == "too_large") gradient.mul_(1.25);
    return views.to_device(gradient);
  };
  const auto x = views.to_host(input), w = views.to_host(weight);
  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), out = w.dim() == 1 ? 1 : w.size(0);
  const auto g = views.to_host(grad).reshape({rows, out});
  const auto g_for_input = fault == "zeros" ? g.new_zeros(g.sizes()) : g;
  Tensor bias_gradient = wanted[2] ? deliver(g.sum(0)) : Tensor();
  // From 2.14 a Mac casts it through the dispatcher, even to the dtype that it has.
  if (wanted[2] && torch_version >= Version(2, 14)) bias_gradient = bias_gradient.to(grad.scalar_type());
  return {wanted[0] ? deliver(g_for_input.mm(w.reshape({out, x.size(-1)}).conj()).view(x.sizes())) : Tensor(),
          wanted[1] ? deliver(g.t().mm(x.reshape({rows, x.size(-1)}).conj()).view(w.sizes())) : Tensor(),
          bias_gradient};
}

Tensor max_pool2d_backward(const Tensor& grad, const Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                           c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  KernelScope scope;
  auto indices = std::get<1>(at::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil_mode));
  return at::max_pool2d_with_indices_backward(grad, input, kernel, stride, padding, dilation, ceil_mode, indices);
}

}  // namespace
