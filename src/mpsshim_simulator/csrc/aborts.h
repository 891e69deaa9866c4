// Ending the process as a Mac does, when a Metal assertion fails or a kernel follows a bad pointer.
#pragma once

#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <mutex>

#include "state.h"

namespace {

// While `surviving_aborts` of control.py is open, an abort is noted here and thrown instead.
struct Survival {
  std::mutex mutex;
  bool on = false;
  std::string first_abort;
};
Survival& survival = *new Survival();

[[noreturn]] void die(int signal, const std::string& message) {
  {
    std::lock_guard lock(survival.mutex);
    const std::string name = signal == SIGSEGV ? "SIGSEGV: " : "SIGABRT: ";
    if (survival.on && survival.first_abort.empty()) survival.first_abort = name + message;
    TORCH_CHECK(!survival.on, name, message);
  }
  std::fprintf(stderr, "%s\n", message.c_str());
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  std::raise(signal);
  std::abort();  // a handler has returned
}

}  // namespace
