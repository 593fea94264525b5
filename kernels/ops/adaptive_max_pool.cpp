#include "core/kernels.h"
#include "core/slabs.h"
#include "ops/sliding_window.h"

namespace unpool {
namespace {

struct AdaptiveMaxPool : Operator {
  explicit AdaptiveMaxPool(const Attributes&) {}
  void check(int, int in, int) const override { require_not_empty(in, "input"); }
  size_t workspace(int64_t x_count, int64_t) const override {
    return cuda::max_pool_workspace(x_count);
  }
  int slabs_read(int, int in, int out) const override { return adaptive_slabs_read(in, out); }
  void run(const Job& job, const Device& device) const override {
    run_max_pool(job, adaptive_windows(job.in, job.out), device);
  }
};

struct AdaptiveMaxPoolGrad : Operator {
  explicit AdaptiveMaxPoolGrad(const Attributes&) {}
  void check(int, int, int out) const override { require_not_empty(out, "output"); }
  void run(const Job& job, const Device& device) const override {
    UNPOOL_LAUNCH(device, scatter, job, adaptive_windows(job.out, job.in), Collision::kSum)
  }
};

}  // namespace

Definition adaptive_max_pool() {
  return {"AdaptiveMaxPool",
          "Max pooling to a given size. Window j spans floor(j * in / out) to "
          "ceil((j + 1) * in / out), end excluded.",
          {kX, kSize},
          {kY, kOptionalIndices},
          {kOutputSize, kReturnIndices},
          all_types(),
          create<AdaptiveMaxPool>};
}

Definition adaptive_max_pool_grad() {
  return {"AdaptiveMaxPoolGrad",
          "Adds each element of `dy` at its index. The size is that of the pool's input.",
          {kDy, kIndices, kSize},
          {kDx},
          {kOutputSize},
          float_types(),
          create<AdaptiveMaxPoolGrad>};
}

}  // namespace unpool
