// Viewing a device tensor as a CPU tensor and back, without copying, so that CPU kernels can run on it.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "memory.h"
#include "sparse.h"

namespace {

// Keeps CPU autocast off the CPU calls inside a simulated kernel, since it cannot reach a Metal kernel's work.
// A dispatch key that the caller has included does see them: a Metal kernel also calls the dispatcher, for
// example to cast each float scalar with `to.dtype`.
class KernelScope {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

// A tensor with the layout of `t` over another storage.
Tensor with_storage(const Tensor& t, c10::Storage storage, c10::DispatchKeySet keys) {
  if (t._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);  // it has no bytes to read
  auto out = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, t.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  out._set_conj(t.is_conj());
  out._set_neg(t.is_neg());
  return out;
}

// Pairs each device storage of one call with a CPU storage over the same bytes. Operands that share a
// device storage share the CPU one too, so that the CPU kernels' overlap checks work.
class HostViews {
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> pairs_;  // device, host

 public:
  Tensor to_host(const Tensor& t) {
    if (t.is_sparse()) return coo_on(at::kCPU, t, [&](const Tensor& part) { return to_host(part); });
    for (auto& [device, host] : pairs_)
      if (device.is_alias_of(t.storage())) return with_storage(t, host, kCpuKeys);
    c10::DataPtr borrowed(const_cast<void*>(t.storage().data()), c10::Device(at::kCPU));
    c10::Storage host({}, t.storage().nbytes(), std::move(borrowed), c10::GetAllocator(at::kCPU), true);
    pairs_.emplace_back(t.storage(), host);
    return with_storage(t, host, kCpuKeys);
  }

  Tensor to_device(const Tensor& t) {
    if (t.layout() != at::kStrided) return coo_on(kMps, t, [&](const Tensor& part) { return to_device(part); });
    for (auto& [device, host] : pairs_)
      if (host.is_alias_of(t.storage())) return with_storage(t, device, kMpsKeys);
    auto* owner = new c10::Storage(t.storage());
    auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
    c10::DataPtr data(owner->mutable_data(), owner, release, at::kCPU);
    c10::Storage device({}, owner->nbytes(), adopt(std::move(data), owner->nbytes()), &allocator, true);
    pairs_.emplace_back(device, *owner);
    return with_storage(t, device, kMpsKeys);
  }

  // Gives the device the new memory of any `out=` operand that the CPU kernel has enlarged.
  void adopt_resized_storages() {
    for (auto& [device, host] : pairs_) {
      if (host.data() == device.data()) continue;
      c10::DataPtr borrowed(host.mutable_data(), c10::Device(at::kCPU));
      device.set_data_ptr_noswap(adopt(host.set_data_ptr(std::move(borrowed)), host.nbytes()));
      device.set_nbytes(host.nbytes());
    }
  }
};

// Applies `f` to each tensor in an argument or result, which may be a list.
template <class F>
c10::IValue map_tensors(const c10::IValue& v, F f) {
  if (v.isTensor()) return v.toTensor().defined() ? c10::IValue(f(v.toTensor())) : v;
  if (!v.isTensorList() && !v.isOptionalTensorList()) return v;
  c10::impl::GenericList out(v.toList().elementType());
  for (const c10::IValue& e : v.toListRef()) out.push_back(map_tensors(e, f));
  return out;
}

bool is_written(const c10::Argument& arg) { return arg.alias_info() && arg.alias_info()->isWrite(); }

}  // namespace
