// What all CUDA kernels use: division by constants, vectors, types and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/job.h"

namespace unpool::cuda {

constexpr int kThreads = 256;
// About as many threads as a large GPU holds at once.
constexpr int kResidentThreads = 1 << 18;

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  unsigned value, magic, shift, negated;

  Divisor() = default;
  Divisor(unsigned d) : value(d), shift(d > 1 ? 63 - __builtin_clz(d - 1) : 31), negated(-d) {
    magic = unsigned(ceil_div<uint64_t>(uint64_t{1} << shift, d));
  }
  __device__ unsigned divide(unsigned n) const { return uint64_t{n} * magic >> shift; }
  // Divides n in place, and gives the remainder.
  __device__ int take(unsigned& n) const {
    unsigned whole = n;
    n = divide(n);
    return int(whole + n * negated);
  }
};

// N elements that one instruction loads or stores.
template <class T, int N>
struct alignas(std::gcd(sizeof(T) * N, size_t{16})) Vector {
  T lane[N];
  __device__ T& operator[](int i) { return lane[i]; }
  __device__ const T& operator[](int i) const { return lane[i]; }
};

template <class T>
constexpr int kLanes = 16 / sizeof(T);

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<
        kBytes == 2, uint16_t,
        std::conditional_t<kBytes == 4, uint32_t,
                           std::conditional_t<kBytes == 8, unsigned long long, uint4>>>>;

// Both go through a plain word: the compiler would copy a struct of half types piece by piece.
// What is loaded `once` is the first to leave the caches.
template <int N, class T>
__device__ Vector<T, N> load_vector(const T* from, bool once = false) {
  auto* address = reinterpret_cast<const Word<sizeof(T) * N>*>(from);
  auto word = once ? __ldcs(address) : __ldg(address);
  Vector<T, N> result;
  memcpy(&result, &word, sizeof word);
  return result;
}

template <class T, int N>
__device__ void store_vector(T* to, const Vector<T, N>& vector) {
  Word<sizeof(T) * N> word;
  memcpy(&word, &vector, sizeof word);
  *reinterpret_cast<decltype(word)*>(to) = word;
}

UNPOOL_SHARED bool is_aligned(const void* pointer, int bytes = 16) {
  return uintptr_t(pointer) % bytes == 0;
}

// Whether x and y can be moved in words of `bytes` along the inner axis.
inline bool fits_words(const Job& job, int bytes = 16) {
  return int64_t{job.inner} * element_size(job.dtype) % bytes == 0 && is_aligned(job.x, bytes) &&
         is_aligned(job.y, bytes);
}

// The types that get vector kernels. The rest take the general ones.
template <class T>
constexpr bool kIsTuned =
    std::is_same_v<T, float> || std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each calls body(T()) with the type for `dtype`, if that is among its types.
template <class Body>
void with_stage_type(int dtype, Body body) {
  if (dtype == UNPOOL_FLOAT32) body(float());
  if (dtype == UNPOOL_FLOAT16) body(__half());
}

template <class Body>
void with_tuned_type(int dtype, Body body) {
  dtype == UNPOOL_BFLOAT16 ? body(__nv_bfloat16()) : with_stage_type(dtype, body);
}

template <class Body>
void with_half_type(int dtype, Body body) {
  if (dtype == UNPOOL_FLOAT16) body(__half());
  if (dtype == UNPOOL_BFLOAT16) body(__nv_bfloat16());
}

template <class Body>
void with_float_type(int dtype, Body body) {
  dtype == UNPOOL_FLOAT64 ? body(double()) : with_tuned_type(dtype, body);
}

template <class Body>
void with_type(int dtype, Body body) {
  switch (dtype) {
    case UNPOOL_UINT8: return body(uint8_t());
    case UNPOOL_INT8: return body(int8_t());
    case UNPOOL_INT16: return body(int16_t());
    case UNPOOL_INT32: return body(int32_t());
    case UNPOOL_INT64: return body(int64_t());
    default: with_float_type(dtype, body);
  }
}

// For kernels that only copy: an unsigned type of 1 to 8 bytes.
template <class Body>
void with_word(int bytes, Body body) {
  if (bytes <= 2) return bytes == 1 ? body(Word<1>()) : body(Word<2>());
  bytes == 4 ? body(Word<4>()) : body(Word<8>());
}

// Rounds floats to T, two to an instruction where the GPU can.
template <class T, int N>
__device__ Vector<T, N> narrowed(const float (&wide)[N]) {
  Vector<T, N> result;
  if constexpr (std::is_same_v<T, __half> && N % 2 == 0) {
    __half2 pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = __floats2half2_rn(wide[2 * i], wide[2 * i + 1]);
    memcpy(static_cast<void*>(&result), pairs, sizeof result);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = T(wide[i]);
  }
  return result;
}

// For Stage::coefficient.
template <class T>
struct ReadAs {
  __device__ float operator()(const void* values, int i) const {
    return float(static_cast<const T*>(values)[i]);
  }
};

// Where a Job keeps the index or code for each element of the pooled tensor.
struct IndexLayout {
  int slice, position_stride, channel_stride;

  IndexLayout(const Job& job, const Axes<int>& pooled)
      : slice(int(int64_t{volume(pooled)} * job.inner)),
        position_stride(job.planar_indices ? 1 : job.inner),
        channel_stride(job.planar_indices ? volume(pooled) : 1) {}

  __device__ int at(int outer, int position, int channel) const {
    return outer * slice + position * position_stride + channel * channel_stride;
  }
};

// An int64 index as an int; negative where it does not fit.
__device__ inline int narrow_index(int64_t index) { return index >> 32 ? -1 : int(index); }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail("CUDA: ", cudaGetErrorString(status));
}

template <class Params>
void launch(void (*kernel)(Params), Params params, const Device& device, dim3 blocks,
            dim3 threads = kThreads, size_t shared_bytes = 0) {
  void* arguments[] = {&params};
  check(cudaLaunchKernel(reinterpret_cast<void*>(kernel), blocks, threads, arguments, shared_bytes,
                         static_cast<cudaStream_t>(device.stream)));
}

}  // namespace unpool::cuda
