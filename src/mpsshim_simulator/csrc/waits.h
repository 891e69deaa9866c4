// Which kernels make the host wait for the GPU.
#pragma once

#include "call.h"

namespace {

// Whether the host needs a value from the device, as the result or for its size, or must upload an index.
bool must_wait(const c10::OperatorHandle& op, const Call& call) {
  if (call.has("indices") && call["indices"].isList()) {
    for (const c10::IValue& index : call["indices"].toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) continue;
      const Tensor& t = index.toTensor();
      if (t.scalar_type() == at::kBool || t.scalar_type() == at::kByte || !t.is_mps()) return true;
    }
    return false;
  }
  if (call.has("output_size") && call["output_size"].isInt()) return false;  // `repeat_interleave`, told its size
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

}  // namespace
