// A real `mps` device type over host memory, for torch builds that have no MPS backend.
//
// This is the only translation unit, so that torch's headers are parsed once; each header beside it has
// one job. Which op has a kernel, and which kernel refuses or miscomputes what in which release, is decided
// in Python and passed in through the `sim_*` functions below.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "generic_kernels.h"
#include "native_kernels.h"
#include "runtime.h"

namespace {

torch::Library& aten() {
  static auto* lib = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::MPS, __FILE__, __LINE__);
  return *lib;
}

}  // namespace

C10_REGISTER_GUARD_IMPL(MPS, Guard);

// Installs the device, with the kernels that are written by hand.
extern "C" void sim_start(int torch_major, int torch_minor, int macos_major, int macos_minor, bool fallback_enabled,
                          const char* advice) {
  torch_version = {torch_major, torch_minor};
  macos_version = {macos_major, macos_minor};
  missing_advice = advice;
  // `import torch` may have cached the do-nothing hooks, so they are replaced where they stand.
  static_assert(sizeof(Hooks) == sizeof(at::MPSHooksInterface));
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks();
  // A CUDA build allows one accelerator only, and a Mac has no CUDA.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) at::CUDAHooksInterface();
  c10::SetAllocator(c10::DeviceType::MPS, &allocator);
  aten().impl("empty.memory_format", empty);
  aten().impl("empty_strided", empty_strided);
  aten().impl("as_strided", as_strided);
  aten().impl("copy_", copy);
  aten().impl("linear_backward", linear_backward);
  aten().impl("max_pool2d_backward", max_pool2d_backward);
  static auto* any = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::MPS, __FILE__, __LINE__);
  any->fallback(fallback_enabled ? torch::CppFunction::makeFromBoxedFunction<&fall_back>()
                                 : torch::CppFunction::makeFromBoxedFunction<&refuse_missing_op>());
}

// Gives an op one of the generic kernels; see `KernelKind` in ops.py.
extern "C" void sim_kernel(const char* op, const char* kind_name) {
  using torch::CppFunction;
  const std::string_view kind = kind_name;
  static auto* composites = new torch::Library(torch::Library::IMPL, "aten",
                                               c10::DispatchKey::CompositeExplicitAutogradNonFunctional, __FILE__, __LINE__);
  if (kind == "convolution") return void(composites->impl(strdup(op), CppFunction::makeFromBoxedFunction<&convolve>()));
  aten().impl(strdup(op), kind == "metadata" ? CppFunction::makeFromBoxedFunction<&metadata_only>()
                          : kind == "cpu"    ? CppFunction::makeFromBoxedFunction<&always_on_cpu>()
                          : kind == "bins"   ? CppFunction::makeFromBoxedFunction<&count_bins>()
                          : kind == "shared" ? CppFunction::makeFromBoxedFunction<&run_shared_code>()
                                             : CppFunction::makeFromBoxedFunction<&compute>());
}

// Gives an op a kernel for COO tensors. One that needs no arithmetic is the CPU's own, as it is on a Mac.
extern "C" void sim_sparse_kernel(const char* op, bool computes) {
  using torch::CppFunction;
  static auto* lib = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::SparseMPS, __FILE__, __LINE__);
  lib->impl(strdup(op), computes ? CppFunction::makeFromBoxedFunction<&compute>()
                                 : CppFunction::makeFromBoxedFunction<&sparse_metadata_only>());
}

// Attaches row `index` of faults/ to an op. It does nothing until `sim_switch` turns the row on.
extern "C" void sim_fault(int index, const char* op, const char* condition, const char* effect, const char* message) {
  if (std::string_view(effect) == "late_read") async_copy_switch = &fault_switches[index];
  else faults[op].push_back({conditions_named(condition), effect, message, &fault_switches[index]});
}

// Names an op of noisy_ops.py.
extern "C" void sim_noisy_op(const char* op, bool adds_terms) { noisy_ops[op] = adds_terms; }

// Sets the seed of the noise, or 0 for none. Returns the previous one.
extern "C" uint64_t sim_noise(uint64_t seed) {
  const uint64_t before = noise_seed.exchange(seed);
  if (seed != before) choose_default_stream();
  return before;
}

extern "C" void sim_switch(int index, bool on) { fault_switches[index] = on; }
extern "C" int64_t sim_limit_convolution(int64_t elements) { return conv_sample_limit.exchange(elements); }
extern "C" int64_t sim_limit_array(int64_t elements) { return array_limit.exchange(elements); }
extern "C" int64_t sim_limit_memory(int64_t bytes) { return ledger.recommended.exchange(bytes); }
extern "C" int64_t sim_crash_on_races(int64_t on) { return races_crash.exchange(on); }
extern "C" int64_t sim_enter_fused_kernel(int64_t on) { return std::exchange(is_in_fused_kernel, on); }
extern "C" int64_t sim_count(int which) { return *std::array{&kernels, &transfers, &fallbacks, &waits}.at(which); }
extern "C" int sim_device_was_created() { return device_created; }
extern "C" const char* sim_first_abort() { return survival.first_abort.c_str(); }

// Returns the previous setting.
extern "C" int sim_survive_aborts(bool on) {
  std::lock_guard lock(survival.mutex);
  if (!survival.on) survival.first_abort.clear();
  return std::exchange(survival.on, on);
}
