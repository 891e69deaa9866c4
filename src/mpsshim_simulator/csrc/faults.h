// The conditions and effects that the rows of faults.py name.
#pragma once

#include <array>
#include <unordered_map>

#include "host_views.h"

namespace {

// The arguments of one call of an op, by name.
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

// The shape of a convolution's output, from the arguments of the forward or the backward op.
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
    size.push_back(transposed ? (in - 1) * stride - pad + reach + at("output_padding")
                              : (in + pad - reach) / stride + 1);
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
    {"shrinking_and_growing_pool", [](const Call& c) {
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
std::array<std::atomic<bool>, 128> fault_switches;

// Throws if an active fault refuses this call; otherwise returns the fault's effect, or "" for none.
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
Tensor read_ignoring_strides(const Tensor& host) {
  const int64_t stored = host.storage().nbytes() / host.element_size() - host.storage_offset();
  const int64_t n = std::min(stored, host.numel());
  auto flat = host.new_zeros({host.numel()});
  flat.narrow(0, 0, n).copy_(host.as_strided({n}, {1}));
  return flat.view(host.sizes());
}

}  // namespace
