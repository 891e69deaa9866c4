// The fault of non-blocking uploads: the copy reads its source only when the device next works, so the
// target gets garbage if the source has been freed by then.
#pragma once

#include <cmath>
#include <mutex>

#include "host_views.h"

namespace {

const std::atomic<bool>* async_copy_switch = nullptr;

class AsyncCopies {
  // Holds both storages weakly, so that a pending copy keeps no memory allocated.
  struct Copy {
    c10::weak_intrusive_ptr<c10::StorageImpl> source, target;
    caffe2::TypeMeta dtype;
    std::vector<int64_t> sizes, strides;
    int64_t offset;
  };
  std::mutex mutex_;
  std::atomic<bool> any_{false};
  std::vector<Copy> pending_;

  static void fill_with_garbage(const Copy& copy) {
    auto storage = copy.target.lock();
    if (!storage) return;
    auto target = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)), kMpsKeys, copy.dtype);
    target.unsafeGetTensorImpl()->set_sizes_and_strides(copy.sizes, copy.strides, copy.offset);
    KernelScope scope;
    HostViews().to_host(target).fill_(target.is_floating_point() ? NAN : 113.0);
  }

 public:
  void add(const Tensor& source, const Tensor& target) {
    std::lock_guard lock(mutex_);
    pending_.push_back({source.storage().getWeakStorageImpl(), target.storage().getWeakStorageImpl(), target.dtype(),
                        target.sizes().vec(), target.strides().vec(), target.storage_offset()});
    any_ = true;
  }

  // Completes the pending copies. Every kernel and every synchronization calls this first.
  void finish() {
    if (!any_) return;
    std::vector<Copy> due;
    {
      std::lock_guard lock(mutex_);
      due.swap(pending_);
      any_ = false;
    }
    for (const Copy& copy : due)
      if (copy.source.expired()) fill_with_garbage(copy);
  }
};
AsyncCopies& async_copies = *new AsyncCopies();

}  // namespace
