// A stage (see core/stage.h) whose coefficients for V lanes are held in registers.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

template <class T, int V>
struct StageLanes {
  float rows[kCoefficientRows][V];

  // Whether neighbouring channels can be loaded four at a time.
  UNPOOL_SHARED static bool has_vectors(const Stage& stage) {
    return stage.coefficients && is_aligned(stage.coefficients) && stage.row_step % 4 == 0;
  }

  __device__ void load_vectors(const Stage& stage, int sample, int channel) {
    const float* first = stage.coefficients + int64_t{sample} * stage.sample_step + channel;
#pragma unroll
    for (int i = 0; i < kCoefficientRows * V; i += 4) {
      const auto four = load_vector<4>(first + i / V * stage.row_step + i % V);
      memcpy(&rows[i / V][i % V], &four, sizeof four);
    }
  }

  __device__ void load_lane(int lane, const Stage& stage, int sample, int channel) {
#pragma unroll
    for (int row = 0; row < kCoefficientRows; ++row)
      rows[row][lane] = stage.coefficient(row, sample, channel, ReadAs<T>());
  }

  // `residual(lane)` is added before the activation.
  template <class Residual>
  __device__ void apply(float (&x)[V], Activation activation, Residual residual) const {
#pragma unroll
    for (int i = 0; i < V; ++i) x[i] = fmaf(x[i], rows[kScale][i], rows[kShift][i]) + residual(i);
    with_activation(activation, [&](auto tag) {
#pragma unroll
      for (int i = 0; i < V; ++i)
        x[i] = activate<tag.kValue, sizeof(T) == 2>(x[i], rows[kSlope][i]);
    });
  }
};

}  // namespace unpool::cuda
