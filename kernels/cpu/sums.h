// What the gradients add in: the tensor's own type, or float for the half types.
#pragma once

#include "cpu/dispatch.h"

namespace unpool::cpu {

template <class T>
class Sums {
 public:
  explicit Sums(const Job& job) : job_(job), is_half_(element_size(job.dtype) < int(sizeof(T))) {}

  // Zeroed sums for `count` elements of y, which get there by finish().
  T* start(size_t first, size_t count) {
    first_ = first;
    if (is_half_) return sums_.assign(count, 0), sums_.data();
    return static_cast<T*>(std::memset(static_cast<T*>(job_.y) + first, 0, count * sizeof(T)));
  }

  // Elements of x, valid until the next call.
  const T* terms(size_t first, size_t count) {
    if constexpr (std::is_same_v<T, float>) {
      if (is_half_) {
        terms_.resize(count);
        auto* halves = static_cast<const uint16_t*>(job_.x) + first;
        vector_kernels().widen(job_.dtype, halves, count, terms_.data());
        return terms_.data();
      }
    }
    return static_cast<const T*>(job_.x) + first;
  }

  void finish() {
    if constexpr (std::is_same_v<T, float>) {
      if (is_half_)
        vector_kernels().narrow(job_.dtype, sums_.data(), sums_.size(),
                                static_cast<uint16_t*>(job_.y) + first_);
    }
  }

 private:
  const Job& job_;
  bool is_half_;
  size_t first_ = 0;
  std::vector<T> terms_, sums_;
};

}  // namespace unpool::cpu
