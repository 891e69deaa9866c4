// The conditions on matrix products and `linear` that the rows of faults/ name.
#pragma once

#include "call.h"

namespace {

constexpr int64_t kLongSum = 32767, kTiledSide = 16;

// A product of (rows, inner) by (inner, columns).
struct Product {
  int64_t rows = 0, inner = 0, columns = 0;

  explicit Product(const Call& c) {
    const bool is_linear = c.has("weight");
    const Tensor& a = c.has("batch1") ? c["batch1"].toTensor() : c.has("mat1") ? c["mat1"].toTensor() : c.first();
    const Tensor& b = c[is_linear ? "weight" : c.has("batch2") ? "batch2" : "mat2"].toTensor();
    if (a.dim() < 2 || b.dim() < 2 || !a.numel() || !a.is_floating_point()) return;
    inner = a.size(-1);
    rows = is_linear ? a.numel() / inner : a.size(-2);
    columns = b.size(is_linear ? 0 : -1);
  }
};

// Whether the call adds up a number of terms between these bounds, in the kernel for matrices that are not thin.
template <int64_t kMost>
bool has_long_sum(const Call& c) {
  const Product p(c);
  if (std::min({p.rows, p.inner, p.columns}) < kTiledSide) return false;
  const auto is_long = [](int64_t size) { return size >= kLongSum && size <= kMost; };
  if (!c.has("output_mask")) return is_long(p.inner);
  const auto wanted = c["output_mask"].toBoolList();
  return (wanted[0] && is_long(p.columns)) || (wanted[1] && is_long(p.rows));
}

const Conditions kProductConditions = {
    {"long_sum", has_long_sum<INT64_MAX>},
    {"sum_of_32767", has_long_sum<kLongSum>},
    {"zero_beta", [](const Call& c) { return c["beta"].toScalar().toComplexDouble() == 0.0; }},
    {"with_bias", [](const Call& c) { return c.is_given("bias"); }},
    {"batches_of_one_row", [](const Call& c) { return c.first().dim() > 2 && c.first().size(-2) == 1; }},
    {"over_65536_batches", [](const Call& c) { return c.first().dim() > 2 && c.first().size(-3) > 65536; }},
    {"bfloat16_weight", [](const Call& c) { return c["weight"].toTensor().scalar_type() == at::kBFloat16; }},
};

}  // namespace
