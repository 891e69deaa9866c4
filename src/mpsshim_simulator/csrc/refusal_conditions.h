// The conditions that the rows of faults/refusals.py name.
#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/result_type.h>

#include "call.h"

namespace {

bool transposed_3d(const Call& c) { return c["transposed"].toBool() && c["weight"].toTensor().dim() == 5; }

const Conditions kRefusalConditions = {
    {"integer", [](const Call& c) { return c10::isIntegralType(c.first().scalar_type(), true); }},
    {"integer_weight", [](const Call& c) { return c10::isIntegralType(c["weight"].toTensor().scalar_type(), true); }},
    {"two_dtypes", [](const Call& c) {
       return c.args[0].isTensor() && c.args[1].isTensor() && c.first().scalar_type() != c.args[1].toTensor().scalar_type();
     }},
    {"int64", [](const Call& c) { return c.first().scalar_type() == at::kLong; }},
    {"complex", [](const Call& c) { return c.first().is_complex(); }},
    {"int32", [](const Call& c) { return c.first().scalar_type() == at::kInt; }},
    {"uint8", [](const Call& c) { return c.first().scalar_type() == at::kByte; }},
    {"complex_factor", [](const Call& c) {
       for (const char* name : {"alpha", "beta"})
         if (c[name].toScalar().toComplexDouble().imag() != 0) return true;
       return false;
     }},
    {"complex_tensor_exponent", [](const Call& c) {
       return c["exponent"].isTensor() &&
              (c["exponent"].toTensor().is_complex() || (c["self"].isTensor() && c.first().is_complex()));
     }},
    {"promotes_to_float64", [](const Call& c) {
       return c["other"].isTensor() && c.first().scalar_type() != c["other"].toTensor().scalar_type() &&
              at::result_type(c.first(), c["other"].toTensor()) == at::kDouble;
     }},
    {"records_gradient", [](const Call& c) { return at::GradMode::is_enabled() && c.first().requires_grad(); }},
    {"non_contiguous_self", [](const Call& c) { return !c.first().is_contiguous(); }},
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
    {"large_conv_output", [](const Call& c) {
       for (int64_t n : conv_output_size(c))
         if (n > 65536) return true;
       return false;
     }},
    {"transposed_3d", transposed_3d},
    {"transposed_3d_half", [](const Call& c) { return transposed_3d(c) && c.first().element_size() == 2; }},
    {"border", [](const Call& c) { return c["padding_mode"].toInt() == 1; }},
    {"bicubic", [](const Call& c) { return c["interpolation_mode"].toInt() == 2; }},
    {"nearest", [](const Call& c) { return c["interpolation_mode"].toInt() == 1; }},
    {"prod", [](const Call& c) { return c["reduce"].toStringRef() == "prod"; }},
    {"amin_or_amax", [](const Call& c) {
       return c["reduce"].toStringRef() == "amin" || c["reduce"].toStringRef() == "amax";
     }},
    {"mean", [](const Call& c) { return c["reduce"].toStringRef() == "mean"; }},
};

}  // namespace
