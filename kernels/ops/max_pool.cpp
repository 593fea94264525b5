#include "core/kernels.h"
#include "core/slabs.h"
#include "ops/sliding_window.h"

namespace unpool {
namespace {

class MaxPool : public Operator {
 public:
  explicit MaxPool(const Attributes& attributes)
      : window_(attributes),
        ceil_mode_(attributes.flag("ceil_mode")),
        partial_(attributes.flag("partial_window")) {}

  bool keeps_one() const override { return partial_; }

  std::optional<SizeRule> default_size(int axis) const override {
    int64_t stride = window_.stride[axis], slack = window_.pads.total(axis) - window_.reach(axis);
    // Ceil mode drops a last window that would start past the input.
    if (ceil_mode_) slack = std::min<int64_t>(slack + stride - 1, window_.pads.begin[axis] - 1);
    return SizeRule{1, slack + stride, stride};
  }

  void check(int axis, int in, int out) const override {
    require_not_empty(in, "input");
    require(out > 0, "a window that spans ", window_.reach(axis), " does not fit an axis of size ",
            in, " with its pads");
    window_.check_limit(axis, in);
    Window window = window_.along(axis, in, out);
    auto check_window = [&](int j) {
      Span taps = window.taps(j);
      require(taps.begin < taps.end, "window ", j, " misses the input, on an axis of size ", in);
    };
    check_window(0);
    check_window(out - 1);
    // Taps can straddle a short axis. Their first position repeats within `in` windows.
    if (window.dilation > in)
      for (int j = 1; j < out && j <= in; ++j) check_window(j);
  }

  size_t workspace(int64_t x_count, int64_t) const override {
    return cuda::max_pool_workspace(x_count);
  }

  int slabs_read(int axis, int, int) const override { return int(window_.reach(axis)); }

  void run(const Job& job, const Device& device) const override {
    run_max_pool(job, window_.over(job.in, job.out), device);
  }

  const SlidingWindow& window() const { return window_; }

 private:
  SlidingWindow window_;
  bool ceil_mode_, partial_;
};

class MaxPoolGrad : public Operator {
 public:
  explicit MaxPoolGrad(const Attributes& attributes) : forward_(attributes) {}

  void check(int axis, int in, int out) const override {
    SizeRule rule = *forward_.default_size(axis);
    require((out + rule.b) / rule.c == in, "pooling an axis of size ", out, " does not give ", in,
            ", the size in 'dy'");
    forward_.check(axis, out, in);
  }

  void run(const Job& job, const Device& device) const override {
    UNPOOL_LAUNCH(device, scatter, job, forward_.window().over(job.out, job.in), Collision::kSum)
  }

 private:
  MaxPool forward_;
};

constexpr unpool_attribute_info kCeilMode{"ceil_mode", UNPOOL_INT,
                                          "1 rounds the number of windows up. Default 0."};

constexpr unpool_attribute_info kPartialWindow{
    "partial_window", UNPOOL_INT,
    "1 takes an axis that is shorter than the window, and gives it one output, as ONNX Runtime's "
    "`MaxPool` does. Default 0."};

}  // namespace

Definition indexed_max_pool() {
  return {"IndexedMaxPool",
          "The maximum of each window, and where in its plane it lies.",
          {kX},
          {kY, kOptionalIndices},
          SlidingWindow::attributes({kCeilMode, kReturnIndices, kCompact, kPartialWindow}),
          all_types(),
          create<MaxPool>};
}

Definition fused_max_pool() {
  return {
      "FusedMaxPool",
      "`IndexedMaxPool` of a stage on `x`, whose result is rounded to its type before it is "
      "compared.",
      {kX, {"coefficients", UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, 0}},
      {kY, kOptionalIndices},
      SlidingWindow::attributes({kCeilMode, kReturnIndices, kCompact, kPartialWindow, kActivation}),
      stage_types(),
      create<MaxPool>,
      UNPOOL_FUSED};
}

Definition indexed_max_pool_grad() {
  return {"IndexedMaxPoolGrad",
          "Adds each element of `dy` at its index. The size is that of the pool's input.",
          {kDy, kIndices, kSize},
          {kDx},
          SlidingWindow::attributes({kCeilMode, kOutputSize, kCompact}),
          float_types(),
          create<MaxPoolGrad>};
}

}  // namespace unpool
