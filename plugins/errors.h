// How a failure leaves a plugin: TensorRT's callbacks return only a status.
#pragma once

#include <stdexcept>
#include <string>

#include "unpool.h"

#define UNPOOL_EXPORT extern "C" __attribute__((visibility("default")))

// The message of this thread's last failed callback, once; else NULL.
UNPOOL_EXPORT const char* unpool_trt_take_error();

namespace unpool::trt {

// Keeps the message for unpool_trt_take_error, and prints it. ILogger is no way out: its vtable
// differs between TensorRT 10 and 11.
void report(const char* message) noexcept;

[[noreturn]] inline void fail(const unpool_op_info& op, const std::string& cause) {
  throw std::runtime_error(op.name + (": " + cause));
}

inline void check(const char* error) {
  if (error) throw std::runtime_error(error);
}

// The one error guard: every callback that can fail runs inside it. Gives TensorRT's status.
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
