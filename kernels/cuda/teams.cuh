// A team of threads, along blockDim.y, that shares one pooling window.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

// Keeps a value in its register, where the compiler would work it out again in the loop.
__device__ inline int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The taps of one window that fall to this thread: first, first + blockDim.y, ... in row-major
// order.
struct Taps {
  Axes<int> count;
  int first, left;  // `left` counts those not yet passed
  int offset;       // of the current one, from the window's corner
  int x = 0, y = 0, dx = 1, dy = 0, move, x_wrap, y_wrap;

  __device__ Taps(const Axes<int>& step, const Axes<int>& extent)
      : count(extent), first(0), left(volume(extent)), offset(0), move(step[2]) {
    if (blockDim.y > 1) {  // a thread that gets no tap repeats the last
      unsigned share = gridDim.y > 1 ? ceil_div<unsigned>(left, gridDim.y) : left;
      unsigned end = min(share * (blockIdx.y + 1), unsigned(left));
      first = min(share * blockIdx.y + threadIdx.y, end - 1);
      left = (end - first + blockDim.y - 1) >> (31 - __clz(blockDim.y));
      Axes<int> at = split(first), by = split(blockDim.y);
      x = at[2], y = at[1], dx = by[2], dy = by[1];
      offset = dot(at, step), move = dot(by, step);
    }
    move = pinned(move);
    x_wrap = pinned(step[1] - count[2] * step[2]);
    y_wrap = pinned(step[0] - count[1] * step[1]);
  }

  __device__ static int dot(const Axes<int>& a, const Axes<int>& b) {
    return unsigned(a[0]) * b[0] + unsigned(a[1]) * b[1] + unsigned(a[2]) * b[2];
  }

  __device__ Axes<int> split(unsigned tap) const {
    if (tap < count[2]) return {{0, 0, int(tap)}};
    unsigned row = tap / count[2], slab = row < count[1] ? 0 : row / count[1];
    return {{int(slab), int(row - slab * count[1]), int(tap - row * count[2])}};
  }

  __device__ void advance() {
    x += dx, y += dy, offset += move;
    if (x >= count[2]) x -= count[2], ++y, offset += x_wrap;
    if (y >= count[1]) y -= count[1], offset += y_wrap;
  }
};

// The team's first member gets the result.
template <class B>
__device__ void merge_team(B& best) {
  extern __shared__ uint4 memory[];
  B* mine = reinterpret_cast<B*>(memory) + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x +
            threadIdx.x;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *mine = best;
    __syncthreads();
    if (threadIdx.y < half) best.merge(B(mine[half * blockDim.x]));
  }
}

}  // namespace unpool::cuda
