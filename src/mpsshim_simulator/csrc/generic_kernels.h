// Boxed kernels that serve any op: run it with the CPU's kernel, fall back to the CPU, or refuse it.
#pragma once

#include <ATen/native/CPUFallback.h>

#include <algorithm>
#include <optional>

#include "async_copies.h"
#include "effects.h"
#include "faults.h"
#include "generator.h"
#include "host_views.h"
#include "noise.h"
#include "races.h"
#include "refusals.h"
#include "waits.h"

namespace {

void count_blocking_copies(int64_t n) { transfers += n, waits += n; }

// The known faults are those of the dense kernels.
bool has_sparse_operand(const Call& call) {
  return std::any_of(call.args.begin(), call.args.end(),
                     [](const c10::IValue& v) { return v.isTensor() && v.toTensor().is_sparse(); });
}

// Calls an op on CPU views. A kernel on `BackendSelect` has seen this call already, and on a Mac sees it once.
void call_on_views(const c10::OperatorHandle& op, const Call& call, Stack* stack) {
  const bool is_dense = !call.args.empty() && call.args[0].isTensor() && !has_sparse_operand(call);
  if (is_dense && !call.has("device") && op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
    return op.redispatchBoxed(kCpuKeys, stack);
  op.callBoxed(stack);
}

// Whether the GPU has no memory left to run a kernel in. Up to torch 2.14 that is not reported.
bool fails_for_memory() {
  if (!ledger.is_overdrawn()) return false;
  TORCH_CHECK(torch_version < Version(2, 15), "MPS command buffer exited with an error: out of memory");
  return true;
}

// Runs the CPU kernel on the operands' own memory: as an MPS kernel would behave, or as the CPU fallback.
void run_on_host(const c10::OperatorHandle& op, Stack* stack, bool as_fallback) {
  const auto& schema = op.schema();
  const size_t n = schema.arguments().size(), base = stack->size() - n;
  std::optional<KernelScope> scope;
  if (!as_fallback) scope.emplace();  // a Mac's fallback runs CPU code in the caller's state too
  const Turn turn;
  async_copies.finish();
  const Call call{schema, Args(stack->data() + base, n)};
  const auto fault = as_fallback || has_sparse_operand(call) ? "" : fault_of(call);
  if (!as_fallback && must_wait(op, call)) ++waits;
  const Noise noise = as_fallback ? Noise() : Noise(call);
  const bool draws_own = noise_seed && !as_fallback && op.hasTag(at::Tag::nondeterministic_seeded);
  HostViews views;
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> written;  // device, host
  for (size_t i = 0; i < n; ++i) {
    auto& v = (*stack)[base + i];
    const auto& arg = schema.arguments()[i];
    if (v.isDevice()) v = c10::Device(at::kCPU);
    if (v.isNone() && !as_fallback && arg.name() == "generator") {
      if (draws_own) v = default_generator();
      else ++inside(default_generator()).draws;
    }
    if (v.isGenerator()) {
      auto g = v.toGenerator();
      const bool ok = as_fallback || g.device().is_mps();
      TORCH_CHECK(ok || schema.name() != "aten::randperm", "Expected a 'mps' generator device but found 'cpu'");
      TORCH_CHECK(ok, "Expected a 'mps' device type for generator but found '", g.device().type(), "'");
      if (!as_fallback) v = host_of(g), ++inside(g).draws;
    }
    const bool host_ok = as_fallback || (arg.name() == "indices" && v.isList()) || arg.name() == "lengths";
    v = map_tensors(v, [&](const Tensor& t) {
      if (!t.is_mps()) {
        if (!host_ok && (t.dim() > 0 || is_written(arg))) refuse_mixed(op, arg.name());
        return t;
      }
      if (as_fallback) count_blocking_copies(is_written(arg) ? 2 : 1);
      else check_computable(t.scalar_type());
      auto host = views.to_host(t);
      if (is_written(arg)) {
        if (fault == "no_write") host = host.clone();
        written.emplace_back(t, host);
      } else if (fault == "ignore_strides" && arg.name() == "self") {
        host = read_ignoring_strides(host);
      }
      return host;
    });
  }
  ++(as_fallback ? fallbacks : kernels);
  const auto effect = fault.empty() ? kEffects.end() : kEffects.find(fault);
  Stack operands;  // for the effect, since the kernel takes its own off the stack
  if (effect != kEffects.end()) operands = call.args.vec(), operands[0] = call.first().clone();
  std::optional<LentStream> lent;
  if (draws_own && !call.has("generator")) lent.emplace();
  call_on_views(op, call, stack);
  lent.reset();
  views.adopt_resized_storages();
  for (auto& [device, host] : written) {
    if (fault == "no_write") continue;
    if (device.is_sparse()) {
      assign_coo(device, host, [&](const Tensor& part) { return views.to_device(part); });
      continue;
    }
    if (host.storage().data() != device.storage().data())
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(views.to_device(host).storage());
    if (host.sizes() != device.sizes() || host.strides() != device.strides())
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  // An in-place op has no separate input to misread, so it gives zeros instead.
  const bool returns_zeros =
      fault == "zeros" || (fault == "ignore_strides" && schema.is_mutable({c10::SchemaArgType::input, 0})) ||
      (!as_fallback && fails_for_memory());
  const size_t m = schema.returns().size();
  if (effect != kEffects.end()) effect->second({schema, operands}, torch::jit::last(*stack, m));
  for (size_t i = 0; i < m; ++i) {
    auto& v = (*stack)[stack->size() - m + i];
    v = map_tensors(v, [&](const Tensor& t) {
      noise.add_to(t);
      if (returns_zeros) t.zero_();
      for (auto& [device, host] : written)
        if (host.is_same(t)) return device;
      if (schema.returns()[i].alias_info()) return t;
      check_allocation(t.scalar_type(), t.dim());
      if (as_fallback) count_blocking_copies(1);
      else check_computable(t.scalar_type());
      return views.to_device(t);
    });
  }
}

void compute(const c10::OperatorHandle& op, Stack* stack) { run_on_host(op, stack, false); }
void metadata_only(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }
void sparse_metadata_only(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

// Two ops whose code is the same for the CPU and for MPS. It brings the indices to a CPU tensor that is written, and
// it samples without replacement by calling `exponential_`.
void run_shared_code(const c10::OperatorHandle& op, Stack* stack) {
  const Call call{op.schema(), torch::jit::last(*stack, op.schema().arguments().size())};
  const bool is_shared = call.has("indices")
                             ? call.first().is_cpu() && call["values"].toTensor().is_cpu()
                             : call.first().is_mps() && (!call["replacement"].toBool() || call["num_samples"].toInt() == 1);
  if (is_shared) op.redispatchBoxed(kCpuKeys, stack);
  else compute(op, stack);
}

// `bincount` as a Mac has it up to torch 2.7, at least: in the dtype of the weights or in int32, never in float64.
void count_bins(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& weights = torch::jit::peek(*stack, 1, 3);
  if (!weights.isTensor() || !weights.toTensor().defined()) return compute(op, stack);
  const auto dtype = weights.toTensor().is_floating_point() ? weights.toTensor().scalar_type() : at::kInt;
  weights = weights.toTensor().to(at::kFloat);
  compute(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

// Stands over a convolution's composite kernel, inside which a macOS build branches into Metal code. A Mac sends one
// whose samples need 64-bit indices to the "overrideable" ops, which have no kernel.
void convolve(const c10::OperatorHandle& op, Stack* stack) {
  const size_t n = op.schema().arguments().size();
  const Call call{op.schema(), Args(stack->data() + stack->size() - n, n)};
  const auto is_mps = [](const c10::IValue& v) { return v.isTensor() && v.toTensor().defined() && v.toTensor().is_mps(); };
  if (std::none_of(call.args.begin(), call.args.end(), is_mps))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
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

void refuse_missing_op(const c10::OperatorHandle& op, Stack*) {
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

// Runs an op that a Mac sends to the CPU whatever PYTORCH_ENABLE_MPS_FALLBACK says. Some are composites,
// whose gradient flows only through real copies to the CPU and back, so torch's own fallback is used.
void always_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  if (op.schema().is_mutable()) return fall_back(op, stack);
  warn_of_fallback(op);
  ++fallbacks;
  at::native::cpu_fallback(op, stack);
}

}  // namespace
