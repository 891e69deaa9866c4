// One call of an op, as the conditions of faults see it.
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
  bool is_given(const char* name) const { return (*this)[name].isTensor() && (*this)[name].toTensor().defined(); }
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

using Condition = bool (*)(const Call&);
using Conditions = std::unordered_map<std::string, Condition>;

}  // namespace
