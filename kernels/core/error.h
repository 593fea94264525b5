// How the kernels refuse a request. The C API turns the exception into its message.
#pragma once

#include <sstream>
#include <stdexcept>

namespace unpool {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace unpool
