// The device's allocator: host memory, labelled `mps` and counted, with a limit and a cache.
#pragma once

#include <c10/core/impl/alloc_cpu.h>
#if SIM_DEVICE_ALLOCATOR
#include <c10/core/CachingDeviceAllocator.h>
#endif
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "state.h"

namespace {

// What the driver would hold. A freed buffer stays in the cache, and serves only a request of its own size, so the
// cache grows with each new shape. Only the numbers are kept: the host's memory is freed at once.
class Ledger {
  std::unordered_map<size_t, int64_t> cached_;  // how many buffers of each size
  int64_t cached_bytes_ = 0;

  void drop_cache() { cached_.clear(), cached_bytes_ = 0; }

 public:
  std::mutex mutex;
  std::atomic<int64_t> allocated{0}, recommended{int64_t{16} << 30};  // bytes
  std::atomic<double> high_watermark{1.7};  // a multiple of `recommended`, or 0 for no limit

  void take(size_t size) {
    std::lock_guard lock(mutex);
    const auto found = cached_.find(size);
    const double limit = high_watermark * recommended;
    if (found != cached_.end() && found->second) {
      --found->second, cached_bytes_ -= size;
    } else if (limit && allocated + cached_bytes_ + size > limit) {
      drop_cache();
      TORCH_CHECK(allocated + size <= limit, "MPS backend out of memory (MPS allocated: ", allocated.load(),
                  " bytes, other allocations: 0 bytes, max allowed: ", int64_t(limit), " bytes). Tried to allocate ",
                  size, " bytes on private pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for "
                  "memory allocations (may cause system failure).");
    }
    allocated += size;
  }

  void give_back(size_t size) {
    std::lock_guard lock(mutex);
    allocated -= size, ++cached_[size], cached_bytes_ += size;
  }

  void empty_cache() {
    device_created = true;
    ++waits;
    std::lock_guard lock(mutex);
    drop_cache();
  }

  // The driver also holds a little for itself.
  int64_t held_by_driver() {
    std::lock_guard lock(mutex);
    return allocated + cached_bytes_ + recommended / 512;
  }

  // Whether the tensors exceed the machine's memory, of which about 70% is recommended. The allocator allows that.
  bool is_overdrawn() const { return allocated * 7 > recommended * 10; }
};
Ledger& ledger = *new Ledger();
const int ledger_survives_forks =
    pthread_atfork([] { ledger.mutex.lock(); }, [] { ledger.mutex.unlock(); }, [] { ledger.mutex.unlock(); });

struct Block {
  c10::DataPtr host;
  size_t size;
};

// Labels host memory as the device's, once the ledger has counted it. It is counted until it is freed.
c10::DataPtr labelled(c10::DataPtr host, size_t size) {
  device_created = true;
  void* data = host.get();
  auto release = [](void* block) {
    ledger.give_back(static_cast<Block*>(block)->size);
    delete static_cast<Block*>(block);
  };
  return {data, new Block{std::move(host), size}, release, kMps};
}

c10::DataPtr adopt(c10::DataPtr host, size_t size) {
  ledger.take(size);
  return labelled(std::move(host), size);
}

#if SIM_DEVICE_ALLOCATOR
struct HostAllocator final : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { ledger.empty_cache(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    device_created = true;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = ledger.allocated;
    stats.reserved_bytes[0].current = ledger.held_by_driver();
    return stats;
  }
#else
struct HostAllocator final : c10::Allocator {
#endif
  c10::DataPtr allocate(size_t n) override {
    ledger.take(n);  // first, so that a request for more than the host has gets the device's error
    try {
      return labelled(c10::GetAllocator(at::kCPU)->allocate(n), n);
    } catch (...) {
      ledger.allocated -= n;
      throw;
    }
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};
HostAllocator& allocator = *new HostAllocator();  // never destroyed: tensors outlive static destructors

}  // namespace
