// The versions that are imitated, the counters, and the names that every file uses.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <string>
#include <utility>

namespace {

using at::Tensor;
using torch::jit::Stack;
using Args = c10::ArrayRef<c10::IValue>;
const c10::Device kMps(c10::DeviceType::MPS, 0);
const c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU), kMpsKeys(c10::DispatchKey::MPS);

using Version = std::pair<int, int>;  // major, minor
Version torch_version, macos_version;
std::string missing_advice;  // the part of the "not currently implemented" error that varies by release
std::atomic<int64_t> conv_sample_limit{INT32_MAX}, array_limit{int64_t{1} << 32};

std::atomic<int64_t> kernels{0}, transfers{0}, fallbacks{0}, waits{0};
std::atomic<bool> device_created{false};  // on a Mac, a forked child can then no longer use MPS

std::atomic<uint64_t> noise_seed{0};  // 0 gives the CPU's rounding and the CPU's random stream

// The finaliser of SplitMix64. It maps 0 to 0.
inline uint64_t scrambled(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
uint64_t noise_salt() { return scrambled(noise_seed); }

}  // namespace
