// Rounding that differs from the CPU's, as a real GPU's does.
//
// A result moves by at most one unit in its last place. The direction is a hash of its magnitude and the seed, so
// the same inputs give the same bits, and a symmetric matrix or an odd function stays so. The bits are changed in
// memory, with no call of an op that a dispatch mode could see.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>
#include <vector>

#include "call.h"

namespace {

std::unordered_map<std::string, bool> noisy_ops;  // by name without the overload: whether it adds up terms
constexpr int64_t kMostTermsSearched = 1 << 14;

bool takes_noise(const Tensor& t) {
  if (!t.defined() || t.layout() != at::kStrided || t._is_zerotensor() || !t.numel()) return false;
  return t.scalar_type() == at::kFloat || t.scalar_type() == at::kHalf || t.scalar_type() == at::kBFloat16;
}

template <class T, class F>
void walk(T* start, c10::IntArrayRef sizes, c10::IntArrayRef strides, F& f) {
  if (sizes.empty()) return f(*start);
  const int64_t size = sizes[0], stride = strides[0];
  if (sizes.size() == 1)
    for (int64_t i = 0; i < size; ++i) f(start[i * stride]);
  else
    for (int64_t i = 0; i < size; ++i) walk(start + i * stride, sizes.slice(1), strides.slice(1), f);
}

// Calls `f` with a reference to each element of a tensor that takes noise, in the order of their indices.
template <class F>
void for_each_value(const Tensor& t, F f) {
  void* data = const_cast<void*>(t.const_data_ptr());
  if (t.scalar_type() == at::kFloat) walk(static_cast<float*>(data), t.sizes(), t.strides(), f);
  else if (t.scalar_type() == at::kHalf) walk(static_cast<c10::Half*>(data), t.sizes(), t.strides(), f);
  else walk(static_cast<c10::BFloat16*>(data), t.sizes(), t.strides(), f);
}

std::vector<float> magnitudes(const Tensor& t) {
  std::vector<float> found(t.numel());
  float* next = found.data();
  for_each_value(t, [&](auto& value) { *next++ = std::fabs(float(value)); });
  return found;
}

// The value or one of its two neighbours. A whole number stays, which keeps 0 and the bounds -1 and 1, and so
// does a value whose last bits are zero, since it was probably never rounded.
template <class T>
T rounded_differently(T value, uint64_t salt) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr Bits kMagnitude = Bits(~Bits(0)) >> 1, kLastBits = sizeof(T) == 4 ? 0xf : 0x3;
  const Bits bits = std::bit_cast<Bits>(value);
  const float size = std::fabs(float(value));
  if (!(bits & kLastBits)) return value;
  if (!(size > float(std::numeric_limits<T>::min()) && size < float(std::numeric_limits<T>::max()))) return value;
  if (size < 0x1p24f && size == float(int32_t(size))) return value;
  return std::bit_cast<T>(Bits(bits + scrambled(salt + (bits & kMagnitude)) % 3 - 1));
}

// The noise of one call. Make it before the kernel runs, since that may overwrite an operand.
//
// A result that only passes on an operand's value is exact on any device: the positive half of `elu`, a row that
// `index_add` does not touch, a product with the identity.
class Noise {
  struct Operand {
    Tensor tensor;
    std::vector<float> before;  // if the kernel overwrites it
    std::vector<float> values() const { return before.empty() ? magnitudes(tensor) : before; }
  };
  std::vector<Operand> operands_;
  bool is_on_ = false, adds_terms_ = false;

  // The float32 values that a sum with one term can give, as an open-addressed table in which 0 is a free slot.
  // A half type has so few values that most results would be among them by chance.
  std::vector<float> single_terms() const {
    std::vector<float> terms;
    for (const Operand& operand : operands_)
      if (operand.tensor.scalar_type() == at::kFloat && operand.tensor.numel() <= kMostTermsSearched)
        for (float value : operand.values())
          if (value > 0) terms.push_back(value);
    std::vector<float> table(std::bit_ceil(2 * terms.size() + 1));
    for (float term : terms) slot(table, term) = term;
    return table;
  }

  static float& slot(std::vector<float>& table, float value) {
    const size_t mask = table.size() - 1;
    size_t i = scrambled(std::bit_cast<uint32_t>(value)) & mask;
    while (table[i] != 0 && table[i] != value) i = (i + 1) & mask;
    return table[i];
  }

 public:
  Noise() = default;

  explicit Noise(const Call& call) {
    if (!noise_seed) return;
    const auto found = noisy_ops.find(call.schema.name());
    if (found == noisy_ops.end()) return;
    if (call.has("exponent") && call["exponent"].isScalar() && call["exponent"].toScalar().equal(2))
      return;  // a square is one multiplication
    is_on_ = true, adds_terms_ = found->second;
    for (size_t i = 0; i < call.args.size(); ++i) {
      const auto& argument = call.schema.arguments()[i];
      if (argument.is_out() || !call.args[i].isTensor() || !takes_noise(call.args[i].toTensor())) continue;
      const Tensor& t = call.args[i].toTensor();
      const bool may_change = call.schema.is_mutable();  // `out=` may be an operand too
      operands_.push_back({t, may_change ? magnitudes(t) : std::vector<float>()});
    }
  }

  void add_to(const Tensor& result) const {
    if (!is_on_ || !takes_noise(result)) return;
    for (int64_t d = 0; d < result.dim(); ++d)
      if (result.size(d) > 1 && !result.stride(d)) return;  // an element would move more than once
    std::vector<std::vector<float>> alongside;
    for (const Operand& operand : operands_)
      if (operand.tensor.numel() == result.numel()) alongside.push_back(operand.values());
    auto terms = adds_terms_ ? single_terms() : std::vector<float>(1);
    const uint64_t salt = noise_salt();
    size_t index = 0;
    for_each_value(result, [&](auto& value) {
      const float size = std::fabs(float(value));
      bool is_passed_on = adds_terms_ && slot(terms, size) != 0;
      for (const auto& values : alongside) is_passed_on |= values[index] == size;
      if (!is_passed_on) value = rounded_differently(value, salt);
      ++index;
    });
  }
};

}  // namespace
