// The device as torch's runtime sees it: the device guard, events and the MPS hooks.
#pragma once

#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <mutex>
#include <unordered_map>

#include "async_copies.h"
#include "generator.h"
#include "memory.h"

namespace {

void synchronize() {
  device_created = true;
  ++waits;
  async_copies.finish();
}

// Passes on an answer that a Mac must create its Metal device to give.
template <class T>
T from_device(T answer) {
  device_created = true;
  return answer;
}

// One device with one stream, on which all work is already complete.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::Stream stream() const { return c10::Stream(c10::Stream::DEFAULT, kMps); }
  c10::DeviceType type() const override { return c10::DeviceType::MPS; }
  c10::Device exchangeDevice(c10::Device) const override { return kMps; }
  c10::Device getDevice() const override { return kMps; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  // An event is the time at which it was recorded.
  void record(void** event, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1));
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    return (reinterpret_cast<intptr_t>(end) - reinterpret_cast<intptr_t>(start)) / 1e6;
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeDevice(const c10::DeviceIndex) const { synchronize(); }  // virtual in some releases only
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
};

// The time at which each `torch.mps.Event` was recorded.
struct Events {
  std::mutex mutex;
  uint32_t last = 0;
  std::unordered_map<uint32_t, std::chrono::steady_clock::time_point> times;
};
Events& events = *new Events();

// What `torch.mps` and `torch.backends.mps` ask of the backend.
// Methods without `override` are virtual in some releases only.
struct Hooks : at::MPSHooksInterface {
  bool hasMPS() const override { return from_device(true); }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    if (torch_version < Version(2, 5) && major > 14) {
      TORCH_WARN("Checking for unexpected MacOS ", major, ".", minor, " returning the answer for 14.0");
      return from_device(macos_version >= Version(14, 0));
    }
    return from_device(macos_version >= Version(major, minor));
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const {
    return torch_version < Version(2, 14) ? &allocator : c10::GetAllocator(at::kCPU);
  }
  void deviceSynchronize() const override { synchronize(); }
  void emptyCache() const override { ledger.empty_cache(); }
  size_t getCurrentAllocatedMemory() const override { return from_device(ledger.allocated.load()); }
  size_t getDriverAllocatedMemory() const override { return from_device(ledger.held_by_driver()); }
  size_t getRecommendedMaxMemory() const { return from_device(ledger.recommended.load()); }
  void setMemoryFraction(double ratio) const override { ledger.high_watermark = from_device(ratio); }
  void profilerStartTrace(const std::string&, bool) const override {}
  void profilerStopTrace() const override {}

  uint32_t acquireEvent(bool) const override {
    std::lock_guard lock(events.mutex);
    return ++events.last;
  }
  void releaseEvent(uint32_t id) const override {
    std::lock_guard lock(events.mutex);
    events.times.erase(id);
  }
  void recordEvent(uint32_t id) const {
    std::lock_guard lock(events.mutex);
    events.times[id] = std::chrono::steady_clock::now();
  }
  void recordEvent(uint32_t id, int64_t) const { recordEvent(id); }
  void waitForEvent(uint32_t) const {}
  void waitForEvent(uint32_t, int64_t) const {}
  void synchronizeEvent(uint32_t) const override { synchronize(); }
  bool queryEvent(uint32_t) const override { return true; }
  double elapsedTimeOfEvents(uint32_t start, uint32_t end) const override {
    std::lock_guard lock(events.mutex);
    TORCH_CHECK(events.times.count(start) && events.times.count(end), "Both events must be recorded first.");
    return std::chrono::duration<double, std::milli>(events.times[end] - events.times[start]).count();
  }

  void init() const {}
  void initMPS() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return from_device(true); }
  c10::DeviceIndex deviceCount() const { return 1; }
  at::Generator getNewGenerator(c10::DeviceIndex) const {
    return at::make_generator<HostGenerator>(at::detail::createCPUGenerator());
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const { return default_generator(); }
  const at::Generator& getDefaultMPSGenerator() const { return default_generator(); }
};

}  // namespace
