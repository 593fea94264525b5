// Stretches of x with the bias applied, which may be read for two vectors past their end.
// They are x itself where nothing has to be done, and else a copy in the caller's scratch.
#pragma once

#include "cpu/vector/convert.h"

namespace unpool::cpu {
namespace {

class Reader {
 public:
  explicit Reader(const Job& job)
      : job_(job),
        x_(static_cast<const char*>(job.x)),
        item_(element_size(job.dtype)),
        slice_(volume(job.in) * job.inner),
        direct_end_(job.bias.values ? 0 : job.x_count() - 2 * kVectorBytes / item_) {}

  // `count` elements of one outer slice, from a position's first channel on.
  const char* stored(int outer, int first, int count, Scratch<char>& scratch) {
    int at = outer * slice_ + first;
    const char* from = x_ + size_t(at) * item_;
    return at + count <= direct_end_ ? from : copy(outer, from, count, scratch);
  }

  template <class Wide>
  const Wide* widened(int outer, int first, int count, Scratch<char>& scratch) {
    int at = outer * slice_ + first;
    if (item_ == sizeof(Wide) && at + count <= direct_end_)
      return reinterpret_cast<const Wide*>(x_) + at;
    return wide_copy<Wide>(outer, first, count, scratch);
  }

 private:
  template <class Wide>
  __attribute__((noinline)) const Wide* wide_copy(int outer, int first, int count,
                                                  Scratch<char>& scratch) {
    if (item_ == sizeof(Wide))
      return reinterpret_cast<const Wide*>(stored(outer, first, count, scratch));
    auto* wide = reinterpret_cast<Wide*>(scratch.room_for(count * sizeof(Wide)));
    widen(job_.dtype, stored(outer, first, count, narrow_), count, wide);
    return wide;
  }

  __attribute__((noinline)) char* copy(int outer, const char* from, int count,
                                       Scratch<char>& scratch) {
    char* to = scratch.room_for(size_t(count) * item_);
    if (!job_.bias.values) {
      std::memcpy(to, from, size_t(count) * item_);
    } else if (job_.dtype == UNPOOL_FLOAT32) {
      add_bias(outer, reinterpret_cast<const float*>(from), count, reinterpret_cast<float*>(to));
    } else {
      float* sums = sums_.room_for(count);
      widen(job_.dtype, from, count, sums);
      add_bias(outer, sums, count, sums);
      narrow(job_.dtype, sums, count, to);
    }
    return to;
  }

  void add_bias(int outer, const float* from, int count, float* to) {
    const Bias& bias = job_.bias;
    float floor = bias.relu ? 0 : -std::numeric_limits<float>::infinity();
    auto add = [floor](float x, float b) { return x + b < floor ? floor : x + b; };
    if (bias.along_inner) {
      while (int(biases_.size()) < count) {
        biases_.resize(biases_.size() + job_.inner);
        widen(job_.dtype, bias.values, job_.inner, &biases_[biases_.size() - job_.inner]);
      }
      const float* biases = biases_.data();
      for (int i = 0; i < count; ++i) to[i] = add(from[i], biases[i]);
    } else {
      if (outer != outer_) {
        size_t channel = (unsigned(bias.first) + (outer_ = outer)) % bias.channels;
        widen(job_.dtype, static_cast<const char*>(bias.values) + channel * item_, 1, &bias_);
      }
      float value = bias_;
      for (int i = 0; i < count; ++i) to[i] = add(from[i], value);
    }
  }

  const Job& job_;
  const char* x_;
  int item_, slice_, direct_end_;
  Scratch<char> narrow_;
  Scratch<float> sums_;
  std::vector<float> biases_;  // along the inner axis: repeated to the length of a stretch
  int outer_ = -1;             // else: whose bias `bias_` is
  float bias_ = 0;
};

}  // namespace
}  // namespace unpool::cpu
