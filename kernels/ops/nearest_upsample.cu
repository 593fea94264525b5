#include "core/kernels.h"
#include "core/remap.h"
#include "ops/padding.h"
#include "ops/sampling.h"

namespace unpool {
namespace {

struct PaddedNearest {
  Reflection reflection;
  Nearest nearest;
  UNPOOL_SHARED int source(int o) const { return nearest.source(reflection.source(o)); }
};

class NearestUpsample : public Operator {
 public:
  explicit NearestUpsample(const Attributes& attributes)
      : sampling_(attributes), padding_(attributes) {}

  std::optional<SizeRule> default_size(int axis) const override {
    return sampling_.scaled_size(axis);
  }

  int64_t margin(int axis) const override { return padding_.pads.total(axis); }

  void check(int axis, int in, int out) const override {
    require_not_empty(in, "input");
    int64_t upsampled = out - padding_.pads.total(axis);
    require(upsampled > 0, "the output would have a spatial axis of size ", upsampled);
    padding_.check(axis, upsampled);
    require(padding_.reflects_once(axis, upsampled), "each pad must be less than ", upsampled,
            ", the size of its upsampled axis");
  }

  int slabs_read(int, int, int) const override { return 1; }

  void run(const Job& job, const Device& device) const override {
    Axes<PaddedNearest> maps;
    for (int axis = 0; axis < 3; ++axis) {
      int upsampled = int(job.out[axis] - padding_.pads.total(axis));
      maps[axis] = {{upsampled - 1, padding_.pads.begin[axis], job.out[axis]},
                    sampling_.along(axis, job.in[axis], upsampled)};
    }
    if (!job.stage.is_active()) return remap(job, maps, device);
    FusedJob fused = FusedJob::staged_copy(job);
    fused.resample = kNearest;
    for (int axis = 0; axis < 3; ++axis) {
      fused.nearest[axis] = maps[axis].nearest;
      fused.border[axis] = padding_.along(axis, maps[axis].nearest.out);
    }
    UNPOOL_LAUNCH(device, fused_pass, fused)
  }

 private:
  Sampling sampling_;
  Padding padding_;
};

class NearestUpsampleGrad : public Operator {
 public:
  explicit NearestUpsampleGrad(const Attributes& attributes) : sampling_(attributes) {}

  void check(int, int in, int out) const override {
    require_not_empty(in, "input");
    require_not_empty(out, "output");
  }

  void run(const Job& job, const Device& device) const override {
    Axes<Nearest> maps;
    for (int axis = 0; axis < 3; ++axis)
      maps[axis] = sampling_.along(axis, job.out[axis], job.in[axis]);
    remap_grad(job, maps, device);
  }

 private:
  Sampling sampling_;
};

}  // namespace

Definition nearest_upsample() {
  return {"NearestUpsample",
          "Output j copies input min(floor(j * r), in - 1), computed in float32.",
          {kX, kSize},
          {kY},
          {kOutputSize,
           kScales,
           kScaleDivisors,
           kRatios,
           kExact,
           {"pads", UNPOOL_INTS, "A `ReflectionPad` of the result, in the same pass. Default 0."}},
          all_types(),
          create<NearestUpsample>};
}

Definition nearest_upsample_grad() {
  return {"NearestUpsampleGrad",
          "Adds each element of `dy` to the element that it was copied from. The size is that of "
          "the forward input.",
          {kDy, kSize},
          {kDx},
          {kOutputSize, kRatios, kExact},
          float_types(),
          create<NearestUpsampleGrad>};
}

}  // namespace unpool
