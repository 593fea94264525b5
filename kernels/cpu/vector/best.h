// A vector of candidates for a maximum.
#pragma once

#include "cpu/vector/lanes.h"

namespace unpool::cpu {
namespace {

// Says where a value came from. It is as wide as the value, and grows in row-major order.
template <class T>
using Tag = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
struct Best {
  Vector<T> value;
  Vector<Tag<T>> tag;

  // For candidates that come in row-major order.
  void follow_with(const Best& later) {
    take(later, (later.value > value) | (later.value != later.value));
  }

  // Inverts the tag of a NaN, or inverts it back. Among flipped candidates that are not ordered by
  // value the lowest tag wins: the last NaN, or else the first maximum.
  Best flipped() const { return {value, tag ^ (value != value)}; }

  // For flipped candidates in any order.
  void merge(const Best& other) {
    take(other, (other.value > value) | (~(other.value < value) & (other.tag < tag)));
  }

 private:
  void take(const Best& other, Vector<Tag<T>> where) {
    value = where < 0 ? other.value : value;
    tag = where < 0 ? other.tag : tag;
  }
};

// Where no tag is wanted, the order of candidates matters only to a NaN and to the sign of a zero.
// So `larger` does for Best as long as a Watch, shown every candidate, meets no NaN and no -0.
template <class T>
class Watch {
 public:
  void see(Vector<T> value) {
    if constexpr (std::is_floating_point_v<T>) {
      sum_ += value;
      least_bits_ = lower(least_bits_, Vector<Tag<T>>(value));
    }
  }

  // Per lane. Infinities of both signs raise it too.
  Vector<Tag<T>> alarm() const {
    return (sum_ != sum_) | (least_bits_ == std::numeric_limits<Tag<T>>::min());
  }

 private:
  Vector<T> sum_{};
  Vector<Tag<T>> least_bits_{};
};

}  // namespace
}  // namespace unpool::cpu
