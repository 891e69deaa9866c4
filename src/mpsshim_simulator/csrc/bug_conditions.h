// The conditions that the rows of faults/bugs.py and faults/aborts.py name, beside those of refusal_conditions.h.
#pragma once

#include "call.h"

namespace {

bool is_strided(const Tensor& t) { return !t.is_contiguous(); }

// Whether MPSGraph gets a temporary copy of the tensor, where it has no strided path.
bool is_gathered(const Tensor& t) { return !t.is_contiguous() || t.storage_offset() != 0; }

bool is_expanded(const Tensor& t) {
  for (int64_t d = 0; d < t.dim(); ++d)
    if (t.size(d) > 1 && t.stride(d) == 0) return true;
  return false;
}

bool any_target(const Call& c, bool (*test)(const Tensor&)) {
  for (size_t i = 0; i < c.args.size(); ++i)
    if (is_written(c.schema.arguments()[i]) && test(c.args[i].toTensor())) return true;
  return false;
}

// The tensor that a layer works on, in its forward or its backward op.
const Tensor& layer_input(const Call& c) { return c.has("input") ? c["input"].toTensor() : c.input(); }

bool has_mixed_floats(const Call& c) {
  std::optional<c10::ScalarType> seen;
  for (const c10::IValue& v : c.args) {
    if (!v.isTensor() || !v.toTensor().defined() || !v.toTensor().is_floating_point()) continue;
    if (!v.toTensor().is_mps()) return false;
    if (seen && *seen != v.toTensor().scalar_type()) return true;
    seen = v.toTensor().scalar_type();
  }
  return false;
}

// Whether a parameter or a running statistic has another dtype than the input.
bool has_other_parameters(const Call& c) {
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    if (!c.has(name) || !c[name].isTensor() || !c[name].toTensor().defined()) continue;
    if (c[name].toTensor().is_mps() && c[name].toTensor().scalar_type() != layer_input(c).scalar_type()) return true;
  }
  return false;
}

bool has_overflowing_strides(const Tensor& t) {
  double product = 1;
  int64_t dense = 1;
  bool standard = true;
  for (int64_t d = t.dim() - 1; d >= 0; dense *= t.size(d--)) {
    product *= t.stride(d);
    standard = standard && t.stride(d) == dense;
  }
  return !standard && product > INT32_MAX;
}

std::vector<int64_t> padding_of(const Call& c) { return c[c.has("pad") ? "pad" : "padding"].toIntVector(); }

bool pads_before_many_elements(const Call& c) {
  const auto pad = padding_of(c);
  int64_t after = 1;
  for (int64_t i = 0; 2 * i + 1 < pad.size() && i < c.input().dim(); ++i) {
    if ((pad[2 * i] || pad[2 * i + 1]) && after >= 65536) return true;
    after *= c.input().size(-1 - i);
  }
  return false;
}

bool crops_a_whole_axis(const Call& c) {
  const auto pad = padding_of(c);
  for (int64_t i = 0; i < pad.size() && i / 2 < c.input().dim(); ++i)
    if (-pad[i] > c.input().size(-1 - i / 2)) return true;
  return false;
}

bool broadcasts_right_side(const Call& c) {
  const Tensor &a = c["A"].toTensor(), &b = c["B"].toTensor();
  if (a.dim() < 3 || b.dim() == 0 || b.sizes() == a.sizes().slice(0, a.dim() - 1)) return false;
  auto batches = [](const Tensor& t) { return c10::multiply_integers(t.sizes().slice(0, t.dim() - 2)); };
  return batches(a) > (b.dim() == 1 ? 1 : batches(b));
}

bool is_far_axis(const Call& c) {
  if (!c.has("dim") || !c["dim"].isInt()) return false;
  const int64_t rank = c.input().dim(), dim = c["dim"].toInt(), from_the_end = dim < 0 ? -dim : rank - dim;
  return from_the_end > 4 && from_the_end <= rank;
}

// How many elements go into each result of a reduction.
int64_t reduced_count(const Call& c) {
  if (!c["dim"].isIntList() || c["dim"].toIntVector().empty() || !c.first().dim()) return c.first().numel();
  int64_t count = 1;
  for (int64_t d : c["dim"].toIntVector()) count *= c.first().size(d);
  return count;
}

const Conditions kBugConditions = {
    {"strided_input", [](const Call& c) { return is_strided(layer_input(c)); }},
    {"gathered_input", [](const Call& c) { return is_gathered(layer_input(c)); }},
    {"expanded_input", [](const Call& c) { return is_expanded(layer_input(c)); }},
    {"not_channels_last_3d", [](const Call& c) { return !layer_input(c).is_contiguous(at::MemoryFormat::ChannelsLast3d); }},
    {"strided_target", [](const Call& c) { return any_target(c, is_strided); }},
    {"gathered_target", [](const Call& c) { return any_target(c, is_gathered); }},
    {"strided_weight", [](const Call& c) { return is_strided(c["weight"].toTensor()); }},
    {"not_channels_last_weight", [](const Call& c) {
       return !c["weight"].toTensor().is_contiguous(at::MemoryFormat::ChannelsLast);
     }},
    {"permuted_gradient", [](const Call& c) { return is_strided(c.first()) && !is_expanded(c.first()); }},
    {"expanded_gradient", [](const Call& c) { return is_expanded(c["grad_output"].toTensor()); }},
    {"overflowing_strides", [](const Call& c) { return has_overflowing_strides(c.first()); }},
    {"one_output_feature", [](const Call& c) { return c["weight"].toTensor().size(0) == 1; }},
    {"no_input_features", [](const Call& c) { return c.first().dim() > 0 && c.first().size(-1) == 0; }},
    {"vector_weight", [](const Call& c) { return c["weight"].toTensor().dim() == 1; }},
    {"without_dim", [](const Call& c) { return c["dim"].isNone(); }},
    {"above_rank_4", [](const Call& c) { return layer_input(c).dim() > 4; }},
    {"far_axis", is_far_axis},
    {"real_floats", [](const Call& c) { return c.first().is_floating_point(); }},
    {"mixed_floats", has_mixed_floats},
    {"other_parameters", has_other_parameters},
    {"broadcast_right_side", broadcasts_right_side},
    {"pads_before_many_elements", pads_before_many_elements},
    {"crops_a_whole_axis", crops_a_whole_axis},
    {"crops", [](const Call& c) {
       for (int64_t side : padding_of(c))
         if (side < 0) return true;
       return false;
     }},
    {"growing_pool", [](const Call& c) {
       auto [h, w] = pool_sides(c);
       return h.second > h.first || w.second > w.first;
     }},
    {"converts_to_an_offset", [](const Call& c) {
       return c.first().storage_offset() != 0 && c.first().scalar_type() != c["src"].toTensor().scalar_type();
     }},
    {"same_gappy_strides", [](const Call& c) {
       const Tensor& source = c["src"].toTensor();
       return c.first().sizes() == source.sizes() && c.first().strides() == source.strides() &&
              !source.is_non_overlapping_and_dense();
     }},
    {"half_floats", [](const Call& c) { return c.first().is_floating_point() && c.first().element_size() == 2; }},
    {"other_target", [](const Call& c) { return c.input().scalar_type() != c["target"].toTensor().scalar_type(); }},
    {"large_filter", [](const Call& c) {
       const auto sides = c["weight"].toTensor().sizes();
       return !c["transposed"].toBool() && sides.size() > 2 && sides.size() < 5 &&
              *std::max_element(sides.begin() + 2, sides.end()) >= 256;
     }},
    {"plain_3d", [](const Call& c) { return !c["transposed"].toBool() && c["weight"].toTensor().dim() == 5; }},
    {"weight_gradient_of_65536", [](const Call& c) {
       return c.first().dim() < 5 && c.first().size(0) >= 65536 && c["output_mask"].toBoolList()[1];
     }},
    {"past_65536_in_length", [](const Call& c) { return c.input().size(-1) > 65536 && c.input().size(-1) % 65536; }},
    {"long_reduction", [](const Call& c) { return reduced_count(c) >= 65536; }},
    {"over_8191_elements", [](const Call& c) { return c.first().numel() >= 8192; }},
    {"huge_input", [](const Call& c) { return c.input().numel() > array_limit; }},
    {"huge_product", [](const Call& c) {
       const Tensor &a = c.first(), &b = c["mat2"].toTensor();
       return a.dim() == 3 && b.dim() == 3 && a.size(0) * a.size(1) * b.size(2) > array_limit;
     }},
};

}  // namespace
