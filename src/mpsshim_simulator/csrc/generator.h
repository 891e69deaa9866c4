// Random number generators for the device.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace {

// A generator that reports the device `mps` and draws from a CPU generator.
struct HostGenerator final : c10::GeneratorImpl {
  at::Generator host;
  explicit HostGenerator(at::Generator g) : GeneratorImpl(kMps, kMpsKeys), host(std::move(g)) {}
  void set_current_seed(uint64_t s) override { host.set_current_seed(s); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& s) override { host.unsafeGetGeneratorImpl()->set_state(s); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new HostGenerator(host.clone()); }
};

// The default generator shares the CPU's stream, so that a seeded run draws the same numbers on either device.
const at::Generator& default_generator() {
  static const auto* g = new at::Generator(at::make_generator<HostGenerator>(at::detail::getDefaultCPUGenerator()));
  return *g;
}

}  // namespace
