// The conditions that the rows of faults/bugs.py name, beside those of refusal_conditions.h.
#pragma once

#include "call.h"

namespace {

const Conditions kBugConditions = {
    {"strided_input", [](const Call& c) { return !c.input().is_contiguous(); }},
    {"strided_target", [](const Call& c) {
       for (size_t i = 0; i < c.args.size(); ++i)
         if (is_written(c.schema.arguments()[i]) && !c.args[i].toTensor().is_contiguous()) return true;
       return false;
     }},
    {"growing_pool", [](const Call& c) {
       auto [h, w] = pool_sides(c);
       return h.second > h.first || w.second > w.first;
     }},
};

}  // namespace
