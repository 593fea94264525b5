#include "core/kernels.h"
#include "core/operator.h"
#include "core/slabs.h"

namespace unpool {
namespace {

struct AdaptiveAvgPool : Operator {
  explicit AdaptiveAvgPool(const Attributes&) {}
  void check(int, int in, int) const override { require_not_empty(in, "input"); }
  int slabs_read(int, int in, int out) const override { return adaptive_slabs_read(in, out); }
  void run(const Job& job, const Device& device) const override { run_average_pool(job, device); }
};

struct AdaptiveAvgPoolGrad : Operator {
  explicit AdaptiveAvgPoolGrad(const Attributes&) {}
  void check(int, int, int out) const override { require_not_empty(out, "output"); }
  void run(const Job& job, const Device& device) const override {
    UNPOOL_LAUNCH(device, average_pool_grad, job)
  }
};

}  // namespace

Definition adaptive_avg_pool() {
  return {"AdaptiveAvgPool",
          "Average pooling to a given size, with the windows of `AdaptiveMaxPool`.",
          {kX, kSize},
          {kY},
          {kOutputSize},
          float_types(),
          create<AdaptiveAvgPool>};
}

Definition adaptive_avg_pool_grad() {
  return {"AdaptiveAvgPoolGrad",
          "Spreads each element of `dy` evenly over its window. The size is that of the pool's "
          "input.",
          {kDy, kSize},
          {kDx},
          {kOutputSize},
          float_types(),
          create<AdaptiveAvgPoolGrad>};
}

}  // namespace unpool
