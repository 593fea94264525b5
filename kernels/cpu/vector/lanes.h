// The compiler's generic vectors.
#pragma once

#include "cpu/dispatch.h"

namespace unpool::cpu {
namespace {

constexpr int kVectorBytes = UNPOOL_VECTOR_BYTES;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::type;

template <class T, int kCount = kLanes<T>>
Vector<T, kCount> load(const T* from) {
  Vector<T, kCount> lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class V>
void store(void* to, V lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

template <class Make, size_t... kLane>
auto make_vector(Make make, std::index_sequence<kLane...>) {
  return Vector<decltype(make(0)), sizeof...(kLane)>{make(int(kLane))...};
}

// Lane i is make(i).
template <int kCount, class Make>
auto make_vector(Make make) {
  return make_vector(make, std::make_index_sequence<kCount>());
}

template <class T>
Vector<T> splat(T value) {
  return make_vector<kLanes<T>>([=](int) { return value; });
}

template <class T>
Vector<T> iota() {
  return make_vector<kLanes<T>>([](int lane) { return T(lane); });
}

template <class V>
V lower(V a, V b) {
  return a < b ? a : b;
}

template <class V>
V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
bool any(V mask) {
  auto words = __builtin_bit_cast(Vector<uint64_t>, mask);
  uint64_t all = 0;
  for (int i = 0; i < kLanes<uint64_t>; ++i) all |= words[i];
  return all;
}

// Lane i is lane picks[i] of `a` followed by `b`.
template <class V, class Picks>
V shuffle(V a, V b, Picks picks) {
#ifdef __clang__
  constexpr int kCount = sizeof a / sizeof a[0];
  return make_vector<kCount>(
      [&](int i) { return (picks[i] & kCount ? b : a)[picks[i] & (kCount - 1)]; });
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

template <class V, class Picks>
V shuffle(V a, Picks picks) {
#ifdef __clang__
  return shuffle(a, a, picks);
#else
  return __builtin_shuffle(a, picks);
#endif
}

// Working memory with room for two vectors past its end. It only grows.
template <class T>
class Scratch {
 public:
  T* room_for(size_t count) {
    if (items_.size() < count + 2 * kLanes<T>) items_.resize(count + 2 * kLanes<T>);
    return data();
  }

  T* data() { return items_.data(); }

 private:
  std::vector<T> items_;
};

}  // namespace
}  // namespace unpool::cpu
