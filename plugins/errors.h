// Reporting a plugin's errors. TensorRT's callbacks can return only a status, not a message.
#pragma once

#include <stdexcept>
#include <string>

#include "unpool.h"

#define UNPOOL_EXPORT extern "C" __attribute__((visibility("default")))

// Gives and clears the message of this thread's last failed callback, or NULL if there is none.
UNPOOL_EXPORT const char* unpool_trt_take_error();

namespace unpool::trt {

// Keeps the message for unpool_trt_take_error, and prints it. ILogger cannot be used, because its
// vtable differs between TensorRT 10 and 11.
void report(const char* message) noexcept;

[[noreturn]] inline void fail(const unpool_op_info& op, const std::string& cause) {
  throw std::runtime_error(op.name + (": " + cause));
}

inline void check(const char* error) {
  if (error) throw std::runtime_error(error);
}

// Runs the body of a callback, reports any exception, and gives the status for TensorRT.
template <class Body>
int32_t guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    report(error.what());
    return -1;
  }
}

}  // namespace unpool::trt
