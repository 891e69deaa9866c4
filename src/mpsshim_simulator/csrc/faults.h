// The rows of faults/, and the effects that come before a kernel runs.
#pragma once

#include <map>
#include <sstream>

#include "aborts.h"
#include "bug_conditions.h"
#include "product_conditions.h"
#include "refusal_conditions.h"

namespace {

// Looks up each of the names, which are separated by spaces.
std::vector<Condition> conditions_named(const char* names) {
  std::vector<Condition> found;
  std::istringstream words(names);
  for (std::string name; words >> name;) {
    const Conditions& table =
        kBugConditions.count(name) ? kBugConditions : kProductConditions.count(name) ? kProductConditions : kRefusalConditions;
    found.push_back(table.at(name));
  }
  return found;
}

struct Fault {
  std::vector<Condition> conditions;
  std::string effect, message;
  const std::atomic<bool>* active;
  bool holds(const Call& call) const {
    return std::all_of(conditions.begin(), conditions.end(), [&](Condition test) { return test(call); });
  }
};
std::unordered_map<std::string, std::vector<Fault>> faults;  // by op name, without the overload
std::map<int, std::atomic<bool>> fault_switches;  // by the index of the row
thread_local bool is_in_fused_kernel = false;  // whose parts are no kernels on a Mac, and so have no faults

// Throws if an active fault refuses this call; otherwise returns the fault's effect, or "" for none.
std::string_view fault_of(const Call& call) {
  auto found = faults.find(call.schema.name());
  if (found == faults.end() || is_in_fused_kernel) return "";
  for (const Fault& fault : found->second) {
    if (!*fault.active || !fault.holds(call)) continue;
    TORCH_CHECK(fault.effect != "RuntimeError", fault.message);
    TORCH_CHECK_NOT_IMPLEMENTED(fault.effect != "NotImplementedError", fault.message);
    if (fault.effect == "abort") die(SIGABRT, fault.message);
    if (fault.effect == "segfault") die(SIGSEGV, fault.message);
    return fault.effect;
  }
  return "";
}

// The same, for a kernel that is written by hand.
std::string_view fault_of(const char* op, const Stack& args) {
  return fault_of({c10::Dispatcher::singleton().findSchemaOrThrow(op, "").schema(), args});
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
