// The device's allocator: host memory, labelled `mps` and counted.
#pragma once

#include <c10/core/impl/alloc_cpu.h>
#if SIM_DEVICE_ALLOCATOR
#include <c10/core/CachingDeviceAllocator.h>
#endif

#include "state.h"

namespace {

std::atomic<int64_t> allocated{0};  // bytes in live storages

struct Block {
  c10::DataPtr host;
  size_t size;
};

// Labels host memory as the device's, and counts it as allocated until it is freed.
c10::DataPtr adopt(c10::DataPtr host, size_t size) {
  device_created = true;
  allocated += size;
  void* data = host.get();
  auto release = [](void* block) {
    allocated -= static_cast<Block*>(block)->size;
    delete static_cast<Block*>(block);
  };
  return {data, new Block{std::move(host), size}, release, kMps};
}

#if SIM_DEVICE_ALLOCATOR
struct HostAllocator final : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    device_created = true;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = allocated;
    return stats;
  }
#else
struct HostAllocator final : c10::Allocator {
#endif
  c10::DataPtr allocate(size_t n) override { return adopt(c10::GetAllocator(at::kCPU)->allocate(n), n); }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};
HostAllocator& allocator = *new HostAllocator();  // never destroyed: tensors outlive static destructors

}  // namespace
