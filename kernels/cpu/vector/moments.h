// The mean and variance of channels that take turns in stretches of floats.
#pragma once

#include "cpu/vector/activations.h"

namespace unpool::cpu {
namespace {

// The count, mean and summed squared deviations of some values.
struct Moments {
  double count = 0, mean = 0, squares = 0;

  void merge(const Moments& other) {
    const double total = count + other.count, step = other.mean - mean;
    mean += step * (other.count / total);
    squares += other.squares + step * step * (count * other.count / total);
    count = total;
  }
};

// Sums each lane's deviations from its mean in the first stretch, so that a large mean does not
// cancel. A stretch is summed in float32, in slots that are the same for every vector size, and the
// stretches in float64.
class LaneSums {
 public:
  static constexpr int kSlots = 32;  // that are summed at a time

  void start(int lanes) {
    lanes_ = lanes, width_ = lanes * ceil_div(kSlots, lanes), count_ = 0;
    pivots_.resize(ceil_div(width_, kSlots) * kSlots);
  }

  // Unless the lanes divide kSlots, that many floats past the end must be readable.
  void add(const float* values, int count) {
    if (count_ == 0) {
      set_pivots([&](int lane) { return values[lane]; });
      accumulate(values, count);
      set_pivots([&](int lane) { return float(moments(lane).mean); });
    }
    accumulate(values, count);
  }

  Moments moments(int lane) const {
    double sum = 0, squares = 0;
    for (int i = lane; i < width_; i += lanes_) sum += sums_[i], squares += squares_[i];
    return {count_, pivots_[lane] + sum / count_, squares - sum * sum / count_};
  }

 private:
  template <class Pivot>
  void set_pivots(Pivot pivot) {
    for (int lane = 0; lane < lanes_; ++lane) {
      const float value = pivot(lane);
      for (int i = lane; i < width_; i += lanes_) pivots_[i] = value;
    }
    sums_.assign(pivots_.size(), 0), squares_.assign(pivots_.size(), 0), count_ = 0;
  }

  void accumulate(const float* values, int count) {
    constexpr int kWidth = kLanes<float>, kVectors = kSlots / kWidth;
    const int width = width_, whole = count - count % width;
    for (int slot = 0; slot < width; slot += kSlots) {
      Floats pivots[kVectors], sums[kVectors] = {}, squares[kVectors] = {};
      for (int v = 0; v < kVectors; ++v) pivots[v] = load(&pivots_[slot + v * kWidth]);
      for (int first = slot; first < whole; first += width) {
        for (int v = 0; v < kVectors; ++v) {
          const Floats deviation = load(values + first + v * kWidth) - pivots[v];
          sums[v] += deviation, squares[v] += deviation * deviation;
        }
      }
      add_to(&sums_[slot], sums), add_to(&squares_[slot], squares);
    }
    for (int i = 0; whole + i < count; ++i) {
      const double deviation = double(values[whole + i]) - pivots_[i];
      sums_[i] += deviation, squares_[i] += deviation * deviation;
    }
    count_ += count / lanes_;
  }

  static void add_to(double* totals, const Floats* vectors) {
    float slots[kSlots];
    std::memcpy(slots, vectors, sizeof slots);
    for (int i = 0; i < kSlots; ++i) totals[i] += slots[i];
  }

  int lanes_ = 1, width_ = 0;
  std::vector<float> pivots_;
  std::vector<double> sums_, squares_;
  double count_ = 0;
};

}  // namespace
}  // namespace unpool::cpu
