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

  // The first `used` lanes, from `channel` on, of a stage that has no `bias`.
  __device__ void load(const Stage& stage, int sample, int channel, int used) {
    if (used == V && channel % 4 == 0 && has_vectors(stage))
      return load_vectors(stage, sample, channel);
    const float* first = stage.coefficients + int64_t{sample} * stage.sample_step + channel;
#pragma unroll
    for (int i = 0; i < kCoefficientRows * V; ++i)
      rows[i / V][i % V] = stage.coefficients && i % V < used
                               ? __ldg(first + i / V * stage.row_step + i % V)
                               : Stage::neutral(i / V);
  }

  // Without a residual, at B positions.
  template <int B>
  __device__ void apply_to_each(float (&x)[B][V], Activation activation) const {
#pragma unroll
    for (int i = 0; i < B * V; ++i)
      x[i / V][i % V] = fmaf(x[i / V][i % V], rows[kScale][i % V], rows[kShift][i % V]);
    with_activation(activation, [&](auto tag) {
#pragma unroll
      for (int i = 0; i < B * V; ++i)
        x[i / V][i % V] =
            activate<tag.kValue, sizeof(T) == 2>(x[i / V][i % V], rows[kSlope][i % V]);
    });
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
