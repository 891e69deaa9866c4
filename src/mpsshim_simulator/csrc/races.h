// The crash of two threads that use the device at once. It is off unless `races` of control.py is open.
#pragma once

#include <chrono>
#include <thread>

#include "aborts.h"

namespace {

std::atomic<bool> races_crash{false};

// Marks a thread as inside a kernel or a copy, and keeps it there long enough for another to run into it.
class Turn {
  static inline std::atomic<int> threads_inside{0};
  static inline thread_local bool is_inside = false;
  bool has_entered_ = false;

 public:
  Turn() {
    if (!races_crash || is_inside) return;
    if (threads_inside++) {
      --threads_inside;
      die(SIGSEGV, "two threads used the device at the same time");
    }
    is_inside = has_entered_ = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  ~Turn() {
    if (has_entered_) is_inside = false, --threads_inside;
  }
};

}  // namespace
