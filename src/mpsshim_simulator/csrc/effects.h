// The effects of faults that change a kernel's results after it has run. They work on CPU views.
#pragma once

#include <ATen/ops/zeros_like.h>

#include "call.h"

namespace {

// The call's first operand is a copy, as it was before the kernel ran.
using Effect = void (*)(const Call& call, Args results);

// Zeroes the solutions of a batch of systems, except the first.
void keep_first_batch(const Call& call, Args results) {
  const Tensor solutions = results[0].toTensor(), first = solutions.clone();
  Tensor kept = solutions.zero_(), values = first;
  for (int64_t d = 2; d < call.first().dim() && kept.numel(); ++d) kept = kept.select(0, 0), values = values.select(0, 0);
  kept.copy_(values);
}

// Normalizes the rows whose variance is below 1e-6 as if they had none.
void lose_small_variance(const Call& call, Args results) {
  const Tensor &out = results[0].toTensor(), &rstd = results[2].toTensor();
  const double eps = call["eps"].toDouble();
  const Tensor is_small = rstd.gt(1 / std::sqrt(eps + 1e-6));
  if (!is_small.any().item<bool>()) return;
  const Tensor factor = rstd.to(at::kFloat).mul(std::sqrt(eps)).reciprocal().masked_fill(is_small.logical_not(), 1);
  const Tensor bias = call.is_given("bias") ? call["bias"].toTensor() : at::zeros_like(factor);
  out.copy_(out.where(is_small.logical_not(), out.sub(bias).mul(factor).add(bias)));
  rstd.mul_(factor);
}

const std::unordered_map<std::string_view, Effect> kEffects = {
    {"first_batch_only", keep_first_batch},
    {"loses_small_variance", lose_small_variance},
    {"multiplies_by_mask", [](const Call& call, Args results) {
       const Tensor& t = results[0].toTensor();
       t.masked_fill_(t.eq(0).logical_and(call.first().isfinite().logical_not()), NAN);
     }},
    {"too_large", [](const Call&, Args results) { results[0].toTensor().mul_(1.25); }},
    {"reads_ignored_input", [](const Call& call, Args results) { results[0].toTensor().add_(call.first().mul(0)); }},
    {"drops_bias", [](const Call& call, Args results) { results[0].toTensor().sub_(call["bias"].toTensor()); }},
    // One draw in a million, which is thirty times a Mac's rate.
    {"draws_zero", [](const Call& call, Args results) {
       const Tensor& t = results[0].toTensor();
       t.masked_fill_(t.lt(1e-6 / call["lambd"].toDouble()), -0.0);
     }},
    // Where a draw rounds up to the bound, the CPU gives the lower one in its place.
    {"draws_upper_bound", [](const Call& call, Args results) {
       const Tensor& t = results[0].toTensor();
       t.masked_fill_(t.eq(call["from"].toDouble()), call["to"].toDouble());
     }},
};

}  // namespace
