#include "core/kernels.h"
#include "core/slabs.h"
#include "ops/sliding_window.h"

namespace unpool {
namespace {

class Unpool : public Operator {
 public:
  explicit Unpool(const Attributes& attributes) : compact_(attributes.flag("compact")) {
    for (const auto& attribute : SlidingWindow::attributes({}))
      if (attributes.has(attribute.name)) window_.emplace(attributes);
  }

  std::optional<SizeRule> default_size(int axis) const override {
    if (!window_) return {};
    int64_t stride = window_->stride[axis];
    return SizeRule{stride, window_->reach(axis) - window_->pads.total(axis) - stride};
  }

  void check(int axis, int in, int out) const override {
    require_not_empty(in, "input");
    require_not_empty(out, "output");
    if (window_)
      window_->check_limit(axis, std::max<int64_t>(out, int64_t{in} * window_->stride[axis]));
  }

  size_t workspace(int64_t, int64_t y_count) const override {
    return cuda::scatter_workspace(y_count) + (window_ ? 0 : cuda::claims_workspace(y_count));
  }

  int slabs_read(int, int, int) const override { return compact_ ? 0 : 1; }

  void run(const Job& job, const Device& device) const override {
    if (needs_slabs(job)) {
      UNPOOL_LAUNCH(device, unpool_large, job)
      return;
    }
    Windows windows = window_ ? window_->over(job.out, job.in) : likely_windows(job);
    UNPOOL_LAUNCH(device, scatter, job, windows,
                  window_ ? Collision::kLastWins : Collision::kLastWinsUnguided)
  }

 private:
  // Most indices come from a pool whose windows tile the plane.
  static Windows likely_windows(const Job& job) {
    Windows windows;
    for (int axis = 0; axis < 3; ++axis) {
      int size = job.out[axis], count = job.in[axis];
      int step = int(std::clamp<int64_t>((int64_t{size} + count / 2) / count, 1, INT_MAX / 16));
      windows[axis] = int64_t{step} * count <= kMaxElements ? Window{size, count, step, step, 0, 1}
                                                            : Window::adaptive(size, count);
    }
    return windows;
  }

  std::optional<SlidingWindow> window_;
  bool compact_;
};

struct UnpoolGrad : Operator {
  explicit UnpoolGrad(const Attributes&) {}

  std::optional<SizeRule> default_size(int) const override {
    return SizeRule{1, 0, 1, UNPOOL_INDICES};
  }

  void check(int, int in, int out) const override {
    require_not_empty(in, "input");
    require_not_empty(out, "output");
  }

  size_t workspace(int64_t x_count, int64_t) const override {
    return cuda::claims_workspace(x_count);
  }

  void run(const Job& job, const Device& device) const override {
    UNPOOL_LAUNCH(device, gather_last, job)
  }
};

}  // namespace

Definition indexed_unpool() {
  return {"IndexedUnpool",
          "Zeros, with each element of `x` put at its index. The window attributes are optional: "
          "they give the default size, and tell the GPU where to expect each index.",
          {kX, kIndices, kSize},
          {kY},
          SlidingWindow::attributes({kOutputSize, kCompact}),
          all_types(),
          create<Unpool>};
}

Definition indexed_unpool_grad() {
  return {"IndexedUnpoolGrad",
          "`dy` at each index, or zero where a later index of the plane is the same.",
          {kDy, kIndices},
          {kDx},
          {},
          float_types(),
          create<UnpoolGrad>};
}

}  // namespace unpool
