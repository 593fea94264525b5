#include "errors.h"

#include <cstdio>
#include <utility>

namespace {

thread_local char text[512];
thread_local bool pending = false;

}  // namespace

void unpool::trt::report(const char* message) noexcept {
  std::snprintf(text, sizeof text, "%s", message);
  pending = true;
  std::fprintf(stderr, "[unpool] %s\n", text);
}

const char* unpool_trt_take_error() { return std::exchange(pending, false) ? text : nullptr; }
