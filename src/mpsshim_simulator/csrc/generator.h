// Random number generators for the device.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace {

// A generator that reports the device `mps` and draws from a CPU generator. Under noise that one is given
// another seed than the caller's, so that its draws are not the CPU's.
struct HostGenerator final : c10::GeneratorImpl {
  at::Generator host;
  std::atomic<uint64_t> draws{0};  // since the seed
  explicit HostGenerator(at::Generator g) : GeneratorImpl(kMps, kMpsKeys), host(std::move(g)) {}
  void set_current_seed(uint64_t s) override { host.set_current_seed(s ^ noise_salt()), draws = 0; }
  void set_offset(uint64_t offset) override { draws = offset; }
  uint64_t get_offset() const override { return draws; }
  uint64_t current_seed() const override { return host.current_seed() ^ noise_salt(); }
  uint64_t seed() override { return host.seed() ^ noise_salt(); }
  void set_state(const c10::TensorImpl& s) override { host.unsafeGetGeneratorImpl()->set_state(s); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new HostGenerator(host.clone()); }
};

// Without noise the default generator shares the CPU's stream, so that a seeded run draws the same numbers on
// either device.
const at::Generator& default_generator() {
  static const auto* g = new at::Generator(at::make_generator<HostGenerator>(at::detail::getDefaultCPUGenerator()));
  return *g;
}

HostGenerator& inside(const at::Generator& g) { return *static_cast<HostGenerator*>(g.unsafeGetGeneratorImpl()); }
at::Generator& host_of(const at::Generator& g) { return inside(g).host; }

// Gives the default generator the stream that goes with the present noise, starting from the CPU's seed.
void choose_default_stream() {
  const at::Generator& cpu = at::detail::getDefaultCPUGenerator();
  host_of(default_generator()) = noise_seed ? at::detail::createCPUGenerator(cpu.current_seed() ^ noise_salt()) : cpu;
}

// Lends the device's stream to the CPU's default generator, for a kernel such as dropout's that takes no other.
class LentStream {
  static void exchange() {
    auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto* own = host_of(default_generator()).get<at::CPUGeneratorImpl>();
    if (cpu == own) return;
    std::scoped_lock lock(cpu->mutex_, own->mutex_);
    const auto engine = cpu->engine();
    cpu->set_engine(own->engine());
    own->set_engine(engine);
  }

 public:
  LentStream() { exchange(); }
  ~LentStream() { exchange(); }
};

}  // namespace
