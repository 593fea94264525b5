// The kernels that are not made from a map. cpu/ and cuda/ each define them with the same results.
#pragma once

#include "core/convolution_job.h"
#include "core/fused_job.h"
#include "core/window.h"

namespace unpool {

// How a scatter treats several elements of x that name the same element of y.
enum class Collision {
  kLastWins,  // in row-major order. Any index within the plane is valid; windows are only a hint.
  kLastWinsUnguided,  // the same, where the windows are a mere guess
  kSum  // in row-major order, in float32 or wider. An index must lie in its window's extent.
};

#define UNPOOL_KERNELS                                                                   \
  /* y is the first maximum, or else the last NaN, of each window of x. */               \
  void max_pool(const Job&, const Windows&, const Device&);                              \
  /* y is the mean of each adaptive window of x. The devices sum in different orders. */ \
  void average_pool(const Job&, const Device&);                                          \
  /* y is the sum of x / taps over the adaptive windows that hold each element. */       \
  void average_pool_grad(const Job&, const Device&);                                     \
  /* y is zero but where the indices put x. A code must name a tap inside the plane. */  \
  void scatter(const Job&, const Windows&, Collision, const Device&);                    \
  /* y is x at each index, or zero where a later index of the plane is the same. */      \
  void gather_last(const Job&, const Device&);                                           \
  /* An unpool by int64 indices of one sample past kMaxElements; see core/slabs.h. */    \
  void unpool_large(const Job&, const Device&);                                          \
  /* Adds a number to the index of each element of y. */                                 \
  void shift_indices(const Job&, int by, const Device&);                                 \
  /* See core/fused_job.h. */                                                            \
  void fused_pass(const FusedJob&, const Device&);

namespace cpu {
UNPOOL_KERNELS
}

namespace cuda {
UNPOOL_KERNELS
void fill_border(const BorderJob&, const Device&);
// Runs a normalised pass (see core/normalised_pass.h) in one launch, if that is possible and pays.
bool try_resident_norm(const FusedJob&, const Device&);
// Scratch bytes, each from the elements of the unpooled tensor.
constexpr int kMaxPartResults = 1 << 16;
constexpr size_t max_pool_workspace(int64_t count) {
  return count < 1 << 19 ? 0 : (kMaxPartResults + 1) * 16;
}
constexpr size_t scatter_workspace(int64_t count) { return count / 32 + 4096; }
// For gather_last; a scatter with kLastWinsUnguided needs this too.
constexpr size_t claims_workspace(int64_t count) { return count * sizeof(int); }
// A norm's statistics are cut into about this many blocks, each of at most 256 channels.
constexpr int kStatisticsBlocks = 528;
constexpr size_t statistics_workspace(int64_t samples, int64_t channels) {
  return (samples * channels + kStatisticsBlocks * 256 + 1) * 2 * sizeof(float);
}
}  // namespace cuda

}  // namespace unpool

// Calls cpu::kernel or cuda::kernel, with `device` as the last argument.
#define UNPOOL_LAUNCH(device, kernel, ...) \
  if (!(device).cuda) {                    \
    cpu::kernel(__VA_ARGS__, device);      \
  } else if constexpr (kHasCuda) {         \
    cuda::kernel(__VA_ARGS__, device);     \
  }
