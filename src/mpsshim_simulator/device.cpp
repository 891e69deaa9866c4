// A real `mps` device type over host memory, for torch builds that have no MPS backend.
//
// This file is mechanism only. Which op has a kernel, and which kernel refuses or miscomputes what in
// which release, is decided in Python and passed in through the `sim_*` functions at the end.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#if SIM_DEVICE_ALLOCATOR
#include <c10/core/CachingDeviceAllocator.h>
#endif

#include <atomic>
#include <chrono>
#include <mutex>
#include <unordered_map>

namespace {
using at::Tensor;
using torch::jit::Stack;
using Args = c10::ArrayRef<c10::IValue>;
const c10::Device kMps(c10::DeviceType::MPS, 0);
const c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU), kMpsKeys(c10::DispatchKey::MPS);

// ---- Settings and counters ----

int torch_minor, macos_version;  // macOS 15.1 is 1501
std::string missing_advice;
std::atomic<int64_t> kernels{0}, transfers{0}, fallbacks{0}, allocated{0}, conv_sample_limit{INT32_MAX};

// ---- Dtypes ----

bool is_wide(c10::ScalarType t) { return t == at::kDouble || t == at::kComplexDouble; }

void refuse_float64(bool refused) {
  TORCH_CHECK_TYPE(!refused, "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                             "support float64. Please use float32 instead.");
}

// complex128 and float8 can be allocated and copied byte for byte; the first kernel refuses them.
void check_computable(c10::ScalarType t) {
  refuse_float64(t == at::kDouble);
  TORCH_CHECK_TYPE(t != at::kComplexDouble && !c10::isFloat8Type(t), "Trying to convert ", t,
                   " to the MPS backend but it does not have support for that dtype.");
  if (macos_version >= 1400 || torch_minor > 8) return;
  TORCH_CHECK_TYPE(t != at::kBFloat16, "MPS BFloat16 is only supported on MacOS 14 or newer");
  TORCH_CHECK_TYPE(!c10::isComplexType(t), "MPS complex types are only supported on MacOS 14.0 or newer.");
}

void check_allocation(c10::ScalarType t, size_t dims) {
  refuse_float64(t == at::kDouble || (t == at::kComplexDouble && torch_minor >= 12));
  TORCH_CHECK(dims <= 16, "MPS supports tensors with dimensions <= 16, but got ", dims, ".");
}

// ---- Memory, streams, generators and events ----

// Host memory that the device owns, and counts.
struct Block {
  c10::DataPtr host;
  size_t size;
};
c10::DataPtr adopt(c10::DataPtr host, size_t size) {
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
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const {}  // virtual in some releases only
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
};

// A generator that says `mps` and draws from a CPU generator.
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

// Shares the CPU's stream, so that a seeded run draws the same numbers on either device.
const at::Generator& default_generator() {
  static const auto* g = new at::Generator(at::make_generator<HostGenerator>(at::detail::getDefaultCPUGenerator()));
  return *g;
}

struct Events {
  std::mutex mutex;
  uint32_t last = 0;
  std::unordered_map<uint32_t, std::chrono::steady_clock::time_point> times;
};
Events& events = *new Events();

// ---- Seeing a device tensor as a CPU one, and back ----

Tensor with_storage(const Tensor& t, c10::Storage storage, c10::DispatchKeySet keys) {
  if (t._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);  // it has no bytes to read
  auto out = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, t.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  out._set_conj(t.is_conj());
  out._set_neg(t.is_neg());
  return out;
}

// The storages of one call. Operands that share a storage share its twin too, so overlap checks work.
class Twins {
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> pairs_;  // device, host

 public:
  Tensor to_host(const Tensor& t) {
    for (auto& [device, host] : pairs_)
      if (device.is_alias_of(t.storage())) return with_storage(t, host, kCpuKeys);
    c10::DataPtr borrowed(const_cast<void*>(t.storage().data()), c10::Device(at::kCPU));
    c10::Storage host({}, t.storage().nbytes(), std::move(borrowed), c10::GetAllocator(at::kCPU), true);
    pairs_.emplace_back(t.storage(), host);
    return with_storage(t, host, kCpuKeys);
  }

  Tensor to_device(const Tensor& t) {
    for (auto& [device, host] : pairs_)
      if (host.is_alias_of(t.storage())) return with_storage(t, device, kMpsKeys);
    auto* keep = new c10::Storage(t.storage());
    auto release = [](void* k) { delete static_cast<c10::Storage*>(k); };
    c10::DataPtr data(keep->mutable_data(), keep, release, at::kCPU);
    c10::Storage device({}, keep->nbytes(), adopt(std::move(data), keep->nbytes()), &allocator, true);
    pairs_.emplace_back(device, *keep);
    return with_storage(t, device, kMpsKeys);
  }

  // An `out=` operand may have been given more memory.
  void keep_growth() {
    for (auto& [device, host] : pairs_) {
      if (host.data() == device.data()) continue;
      c10::DataPtr borrowed(host.mutable_data(), c10::Device(at::kCPU));
      device.set_data_ptr_noswap(adopt(host.set_data_ptr(std::move(borrowed)), host.nbytes()));
      device.set_nbytes(host.nbytes());
    }
  }
};

template <class F>
c10::IValue map_tensors(const c10::IValue& v, F f) {
  if (v.isTensor()) return v.toTensor().defined() ? c10::IValue(f(v.toTensor())) : v;
  if (!v.isTensorList() && !v.isOptionalTensorList()) return v;
  c10::impl::GenericList out(v.toList().elementType());
  for (const c10::IValue& e : v.toListRef()) out.push_back(map_tensors(e, f));
  return out;
}

bool is_written(const c10::Argument& arg) { return arg.alias_info() && arg.alias_info()->isWrite(); }

// ---- Faults: a condition on an op's arguments, and what happens when it holds ----

struct Call {
  const c10::FunctionSchema& schema;
  Args args;
  const Tensor& first() const { return args[0].toTensor(); }
  const c10::IValue& operator[](const char* name) const { return args[*schema.argumentIndexWithName(name)]; }
  bool has(const char* name) const { return schema.argumentIndexWithName(name).has_value(); }
  const Tensor& input() const { return has("self") ? (*this)["self"].toTensor() : first(); }
};

// Height and width of an adaptive pool, as {in, out} pairs.
std::array<std::pair<int64_t, int64_t>, 2> pool_sides(const Call& c) {
  auto out = c.has("output_size") ? c["output_size"].toIntVector() : c.first().sizes().vec();
  return {{{c.input().size(-2), out[out.size() - 2]}, {c.input().size(-1), out.back()}}};
}

std::vector<int64_t> conv_output_size(const Call& c) {
  if (c.has("grad_output")) return c.first().sizes().vec();
  const Tensor& weight = c["weight"].toTensor();
  const bool transposed = c["transposed"].toBool();
  std::vector<int64_t> size{c.first().size(0), transposed ? weight.size(1) * c["groups"].toInt() : weight.size(0)};
  for (int64_t d = 0; d + 2 < std::min(weight.dim(), c.first().dim()); ++d) {
    auto at = [&](const char* name) {
      auto values = c[name].toIntVector();
      return values[std::min<size_t>(d, values.size() - 1)];
    };
    const int64_t in = c.first().size(d + 2), reach = at("dilation") * (weight.size(d + 2) - 1) + 1;
    const int64_t stride = std::max<int64_t>(at("stride"), 1), pad = 2 * at("padding");
    size.push_back(transposed ? (in - 1) * stride - pad + reach + at("output_padding") : (in + pad - reach) / stride + 1);
  }
  return size;
}

bool transposed_3d(const Call& c) { return c["transposed"].toBool() && c["weight"].toTensor().dim() == 5; }

using Condition = bool (*)(const Call&);
const std::unordered_map<std::string, Condition> kConditions = {
    {"integer", [](const Call& c) { return c10::isIntegralType(c.first().scalar_type(), true); }},
    {"int64", [](const Call& c) { return c.first().scalar_type() == at::kLong; }},
    {"complex", [](const Call& c) { return c.first().is_complex(); }},
    {"strided_input", [](const Call& c) { return !c.input().is_contiguous(); }},
    {"strided_target", [](const Call& c) {
       for (size_t i = 0; i < c.args.size(); ++i)
         if (is_written(c.schema.arguments()[i]) && !c.args[i].toTensor().is_contiguous()) return true;
       return false;
     }},
    {"opposed_pool", [](const Call& c) {
       auto [h, w] = pool_sides(c);
       return (h.first - h.second) * (w.first - w.second) < 0;
     }},
    {"uneven_shrinking_pool", [](const Call& c) {
       for (auto [in, out] : pool_sides(c))
         if (out > 0 && in > out && in % out) return true;
       return false;
     }},
    {"uneven_growing_pool", [](const Call& c) {
       for (auto [in, out] : pool_sides(c))
         if (in > 0 && out > in && out % in) return true;
       return false;
     }},
    {"growing_pool", [](const Call& c) {
       auto [h, w] = pool_sides(c);
       return h.second > h.first || w.second > w.first;
     }},
    {"large_conv_output", [](const Call& c) {
       for (int64_t n : conv_output_size(c))
         if (n > 65536) return true;
       return false;
     }},
    {"transposed_3d", transposed_3d},
    {"transposed_3d_half", [](const Call& c) { return transposed_3d(c) && c.first().element_size() == 2; }},
    {"border", [](const Call& c) { return c["padding_mode"].toInt() == 1; }},
    {"bicubic", [](const Call& c) { return c["interpolation_mode"].toInt() == 2; }},
    {"mean", [](const Call& c) { return c["reduce"].toStringRef() == "mean"; }},
};

struct Fault {
  Condition holds;
  std::string effect, message;
  const std::atomic<bool>* active;
};
std::unordered_map<std::string, std::vector<Fault>> faults;  // by op name, without the overload
std::array<std::atomic<bool>, 128> switches;
const std::atomic<bool>* async_copy_switch = nullptr;

// Raises a refusal, or returns the way in which the kernel is to go wrong.
std::string_view fault_of(const Call& call) {
  auto found = faults.find(call.schema.name());
  if (found == faults.end()) return "";
  for (const Fault& fault : found->second) {
    if (!*fault.active || !fault.holds(call)) continue;
    TORCH_CHECK(fault.effect != "RuntimeError", fault.message);
    TORCH_CHECK_NOT_IMPLEMENTED(fault.effect != "NotImplementedError", fault.message);
    return fault.effect;
  }
  return "";
}

// What a kernel that ignores strides sees: the storage in order, and zeros past its end.
Tensor misread(const Tensor& host) {
  const int64_t stored = host.storage().nbytes() / host.element_size() - host.storage_offset();
  const int64_t n = std::min(stored, host.numel());
  auto flat = host.new_zeros({host.numel()});
  flat.narrow(0, 0, n).copy_(host.as_strided({n}, {1}));
  return flat.view(host.sizes());
}

// A non-blocking copy reads its source when the device next works, whether or not the source still exists.
struct AsyncCopies {
  std::mutex mutex;
  std::atomic<bool> any{false};
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Tensor>> pending;  // source, target

  void add(const Tensor& source, const Tensor& target) {
    std::lock_guard lock(mutex);
    pending.emplace_back(source.storage().getWeakStorageImpl(), with_storage(target, target.storage(), kMpsKeys));
    any = true;
  }
  void finish() {
    if (!any) return;
    decltype(pending) due;
    {
      std::lock_guard lock(mutex);
      due.swap(pending);
      any = false;
    }
    for (auto& [source, target] : due)
      if (source.expired()) Twins().to_host(target).fill_(target.is_floating_point() ? NAN : 113.0);
  }
};
AsyncCopies& async_copies = *new AsyncCopies();

// ---- Mixed devices: there is no common check on a Mac, so each family of kernels has its own words ----

[[noreturn]] void refuse_mixed(const c10::OperatorHandle& op, const std::string& arg) {
  const std::string& name = op.schema().name();
  const bool conv = name == "aten::convolution" || name == "aten::_convolution";
  TORCH_CHECK(name != "aten::linear", "Tensor for argument ", arg, " is on cpu but expected on mps");
  TORCH_CHECK(!conv || arg != "input", "slow_conv2d_forward_mps: input(device='cpu') and weight(device=mps:0')  "
                                       "must be on the same device");
  TORCH_CHECK(!conv || torch_minor < 16, "Expected all tensors to be on the same device, but got ", arg,
              " is on cpu, different from other tensors on mps:0");
  TORCH_CHECK(!conv, "Input type (MPSFloatType) and ", arg, " type (torch.FloatTensor) should be the same");
  TORCH_CHECK(arg != "self" || (name != "aten::index" && name != "aten::_index_put_impl_"),
              "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  TORCH_CHECK(name != "aten::cat" || torch_minor > 9,
              "torch.cat(): all input tensors must be on the same device. Received mps:0 and cpu");
  TORCH_CHECK(name != "aten::index_select" || torch_minor < 14, "Passed CPU tensor to MPS op");
  TORCH_CHECK(!op.hasTag(at::Tag::pointwise) && name != "aten::cat" && name != "aten::_index_put_impl_",
              "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!");
  TORCH_CHECK(false, "Placeholder storage has not been allocated on MPS device!");
}

// ---- Kernels ----

// Runs the CPU kernel on the operands' own memory: as an MPS kernel would behave, or as the CPU fallback.
void run_on_host(const c10::OperatorHandle& op, Stack* stack, bool as_fallback) {
  const auto& schema = op.schema();
  const size_t n = schema.arguments().size(), base = stack->size() - n;
  async_copies.finish();
  const auto fault = as_fallback ? "" : fault_of({schema, Args(stack->data() + base, n)});
  Twins twins;
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> written;  // device, host
  for (size_t i = 0; i < n; ++i) {
    auto& v = (*stack)[base + i];
    const auto& arg = schema.arguments()[i];
    if (v.isDevice()) v = c10::Device(at::kCPU);
    if (v.isGenerator()) {
      auto g = v.toGenerator();
      const bool ok = as_fallback || g.device().is_mps();
      TORCH_CHECK(ok || schema.name() != "aten::randperm", "Expected a 'mps' generator device but found 'cpu'");
      TORCH_CHECK(ok, "Expected a 'mps' device type for generator but found '", g.device().type(), "'");
      if (!as_fallback) v = static_cast<HostGenerator*>(g.unsafeGetGeneratorImpl())->host;
    }
    const bool host_ok = as_fallback || (arg.name() == "indices" && v.isList()) || arg.name() == "lengths";
    v = map_tensors(v, [&](const Tensor& t) {
      if (!t.is_mps()) {
        if (!host_ok && (t.dim() > 0 || is_written(arg))) refuse_mixed(op, arg.name());
        return t;
      }
      if (as_fallback) transfers += is_written(arg) ? 2 : 1;
      else check_computable(t.scalar_type());
      auto host = twins.to_host(t);
      if (is_written(arg)) {
        if (fault == "no_write") host = host.clone();
        written.emplace_back(t, host);
      } else if (fault == "misread" && arg.name() == "self") {
        host = misread(host);
      }
      return host;
    });
  }
  ++(as_fallback ? fallbacks : kernels);
  op.callBoxed(stack);
  twins.keep_growth();
  for (auto& [device, host] : written) {
    if (fault == "no_write") continue;
    if (host.storage().data() != device.storage().data())
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(twins.to_device(host).storage());
    if (host.sizes() != device.sizes() || host.strides() != device.strides())
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  const size_t m = schema.returns().size();
  for (size_t i = 0; i < m; ++i) {
    auto& v = (*stack)[stack->size() - m + i];
    v = map_tensors(v, [&](const Tensor& t) {
      if (fault == "zeros" || (fault == "misread" && schema.is_mutable({c10::SchemaArgType::input, 0}))) t.zero_();
      for (auto& [device, host] : written)
        if (host.is_same(t)) return device;
      if (schema.returns()[i].alias_info()) return t;
      check_allocation(t.scalar_type(), t.dim());
      if (as_fallback) ++transfers;
      else check_computable(t.scalar_type());
      return twins.to_device(t);
    });
  }
}

void compute(const c10::OperatorHandle& op, Stack* stack) { run_on_host(op, stack, false); }
void metadata_only(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

// A Mac sends a convolution whose samples need 64-bit indices to the "overrideable" ops, which have no kernel.
void convolve(const c10::OperatorHandle& op, Stack* stack) {
  const size_t n = op.schema().arguments().size();
  const Call call{op.schema(), Args(stack->data() + stack->size() - n, n)};
  const Tensor& input = call["input"].toTensor();
  const int64_t out = c10::multiply_integers(conv_output_size(call));
  if (!input.is_mps() || !input.numel() || std::max(input.numel(), out) / input.size(0) <= conv_sample_limit)
    return compute(op, stack);
  const auto other = c10::Dispatcher::singleton().findSchemaOrThrow(
      call.has("grad_output") ? "aten::convolution_backward_overrideable" : "aten::convolution_overrideable", "");
  Stack args;
  for (const auto& arg : other.schema().arguments()) args.push_back(call[arg.name().c_str()]);
  other.callBoxed(&args);
  torch::jit::drop(*stack, n);
  stack->insert(stack->end(), args.begin(), args.end());
}

void missing(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The operator '", op.schema().operator_name(),
      "' is not currently implemented for the MPS device. ", missing_advice, " As a temporary fix, you can set the "
      "environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a fallback for this op. "
      "WARNING: this will be slower than running natively on MPS.");
}

void warn_of_fallback(const c10::OperatorHandle& op) {
  TORCH_WARN_ONCE("The operator '", op.schema().operator_name(), "' is not currently supported on the MPS backend "
                  "and will fall back to run on the CPU. This may have performance implications.");
}

void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  warn_of_fallback(op);
  run_on_host(op, stack, true);
}

// Some of these ops are composites, whose gradient flows only through real copies to the CPU and back.
void always_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  if (op.schema().is_mutable()) return fall_back(op, stack);
  warn_of_fallback(op);
  ++fallbacks;
  at::native::cpu_fallback(op, stack);
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  async_copies.finish();
  const bool crosses = self.is_mps() != source.is_mps(), casts = self.scalar_type() != source.scalar_type();
  if (self.is_meta()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (casts && source.is_mps()) {  // a cast runs on the GPU, unless the source is on the CPU
    if (self.is_cpu() && is_wide(self.scalar_type()) && torch_minor >= 14) {
      TORCH_CHECK(torch_minor == 14, "Undefined type ", self.scalar_type());
      return self;  // 2.14 reports nothing and writes nothing
    }
    check_computable(source.scalar_type());
    check_computable(self.scalar_type());
  }
  ++(crosses ? transfers : kernels);
  Twins twins;
  (self.is_mps() ? twins.to_host(self) : self).copy_(source.is_mps() ? twins.to_host(source) : source);
  if (non_blocking && crosses && !casts && self.is_mps() && async_copy_switch && *async_copy_switch)
    async_copies.add(source, self);
  return self;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  check_allocation(c10::dtype_or_default(dtype), size.size());
  return at::detail::empty_generic(size, &allocator, kMpsKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  refuse_float64(c10::dtype_or_default(dtype) == at::kDouble);
  return at::detail::empty_strided_generic(size, stride, &allocator, kMpsKeys, c10::dtype_or_default(dtype));
}

// The CPU kernel of older releases refuses mps tensors.
Tensor as_strided(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<int64_t> offset) {
  auto out = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(t.storage()), t.key_set(), t.dtype());
  at::native::setStrided(out, size, stride, offset.value_or(t.storage_offset()));
  return out;
}

// `linear` and `max_pool2d` have kernels on a Mac, and with them backward ops that the CPU lacks.
std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                                                   std::array<bool, 3> wanted) {
  ++kernels;
  async_copies.finish();
  Twins twins;
  const auto x = twins.to_host(input), w = twins.to_host(weight);
  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), out = w.dim() == 1 ? 1 : w.size(0);
  const auto g = twins.to_host(grad).reshape({rows, out});
  return {wanted[0] ? twins.to_device(g.mm(w.reshape({out, x.size(-1)}).conj()).view(x.sizes())) : Tensor(),
          wanted[1] ? twins.to_device(g.t().mm(x.reshape({rows, x.size(-1)}).conj()).view(w.sizes())) : Tensor(),
          wanted[2] ? twins.to_device(g.sum(0)) : Tensor()};
}

Tensor max_pool2d_backward(const Tensor& grad, const Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                           c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  auto indices = std::get<1>(at::max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil_mode));
  return at::max_pool2d_with_indices_backward(grad, input, kernel, stride, padding, dilation, ceil_mode, indices);
}

torch::Library& aten() {
  static auto* lib = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::MPS, __FILE__, __LINE__);
  return *lib;
}

// Methods without `override` are virtual in some releases only.
struct Hooks : at::MPSHooksInterface {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override { return macos_version >= int(major * 100 + minor); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const { return torch_minor < 14 ? &allocator : c10::GetAllocator(at::kCPU); }
  void deviceSynchronize() const override { async_copies.finish(); }
  void emptyCache() const override {}
  size_t getCurrentAllocatedMemory() const override { return allocated; }
  size_t getDriverAllocatedMemory() const override { return allocated; }
  size_t getRecommendedMaxMemory() const { return size_t{16} << 30; }
  void setMemoryFraction(double) const override {}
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
  void synchronizeEvent(uint32_t) const override {}
  bool queryEvent(uint32_t) const override { return true; }
  double elapsedTimeOfEvents(uint32_t start, uint32_t end) const override {
    std::lock_guard lock(events.mutex);
    TORCH_CHECK(events.times.count(start) && events.times.count(end), "Both events must be recorded first.");
    return std::chrono::duration<double, std::milli>(events.times[end] - events.times[start]).count();
  }

  void init() const {}
  void initMPS() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  c10::DeviceIndex deviceCount() const { return 1; }
  at::Generator getNewGenerator(c10::DeviceIndex) const { return at::make_generator<HostGenerator>(at::detail::createCPUGenerator()); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const { return default_generator(); }
  const at::Generator& getDefaultMPSGenerator() const { return default_generator(); }
};
}  // namespace

C10_REGISTER_GUARD_IMPL(MPS, Guard);

// ---- What Python calls ----

extern "C" void sim_start(int minor, int macos, bool fallback_enabled, const char* advice) {
  torch_minor = minor;
  macos_version = macos;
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
                                 : torch::CppFunction::makeFromBoxedFunction<&missing>());
}

extern "C" void sim_kernel(const char* op, const char* kind_name) {
  using torch::CppFunction;
  const std::string_view kind = kind_name;
  aten().impl(strdup(op), kind == "metadata"      ? CppFunction::makeFromBoxedFunction<&metadata_only>()
                          : kind == "cpu"         ? CppFunction::makeFromBoxedFunction<&always_on_cpu>()
                          : kind == "convolution" ? CppFunction::makeFromBoxedFunction<&convolve>()
                                                  : CppFunction::makeFromBoxedFunction<&compute>());
}

extern "C" void sim_fault(int index, const char* op, const char* condition, const char* effect, const char* message) {
  if (std::string_view(effect) == "late_read") async_copy_switch = &switches.at(index);
  else faults[op].push_back({kConditions.at(condition), effect, message, &switches.at(index)});
}

extern "C" void sim_switch(int index, bool on) { switches.at(index) = on; }
extern "C" int64_t sim_limit_convolution(int64_t elements) { return conv_sample_limit.exchange(elements); }
extern "C" int64_t sim_count(int which) { return which == 0 ? kernels : which == 1 ? transfers : fallbacks; }
