// COO tensors, which MPS has from torch 2.9: the same tensor over the CPU's view of its indices and values.
#pragma once

#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims.h>

#include "state.h"

namespace {

// Makes `target` the COO tensor `source`, with `view` applied to its indices and values.
template <class View>
void assign_coo(const Tensor& target, const Tensor& source, View view) {
  auto *to = at::sparse::get_sparse_impl(target), *from = at::sparse::get_sparse_impl(source);
  const bool allowed = to->allow_tensor_metadata_change();
  to->set_allow_tensor_metadata_change(true);
  to->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
  to->set_indices_and_values_unsafe(view(from->indices()), view(from->values()));
  to->set_coalesced(from->coalesced());
  to->set_allow_tensor_metadata_change(allowed);
}

// The COO tensor `t` on another device. Before torch 2.9 MPS refuses, and it has no other sparse layout.
template <class View>
Tensor coo_on(c10::Device device, const Tensor& t, View view) {
  TORCH_CHECK_NOT_IMPLEMENTED(t.is_sparse(), "Could not run 'new_compressed_tensor' from the 'mps:0' device.)");
  auto out = at::_sparse_coo_tensor_with_dims(t.sparse_dim(), t.dense_dim(), t.sizes(), t.options().device(device));
  assign_coo(out, t, view);
  return out;
}

}  // namespace
