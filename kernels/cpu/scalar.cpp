#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/kernels.h"
#include "cpu/parallel.h"
#include "cpu/remap.h"

namespace unpool::cpu {
namespace {

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  BFloat16(float value) {
    uint32_t u;
    std::memcpy(&u, &value, 4);
    bits = value != value ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t u = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &u, 4);
    return value;
  }
};

template <class F>
void with_type(int dtype, F f) {
  switch (dtype) {
    case UNPOOL_FLOAT32: return f(float{});
    case UNPOOL_FLOAT64: return f(double{});
    case UNPOOL_FLOAT16: return f(_Float16{});
    case UNPOOL_BFLOAT16: return f(BFloat16{});
    case UNPOOL_UINT8: return f(uint8_t{});
    case UNPOOL_INT8: return f(int8_t{});
    case UNPOOL_INT16: return f(int16_t{});
    case UNPOOL_INT32: return f(int32_t{});
    default: return f(int64_t{});
  }
}

template <class T>
using Sum = std::conditional_t<sizeof(T) == 8, double, float>;

// One outer and one inner index of a job.
template <class T>
struct Plane {
  const Job& job;
  int outer, inner;

  size_t at(int size, int i) const { return (size_t(outer) * size + i) * job.inner + inner; }
  size_t index_at(int size, int i) const {
    return job.planar_indices ? (size_t(outer) * job.inner + inner) * size + i : at(size, i);
  }
  T& y(int i) const { return static_cast<T*>(job.y)[at(volume(job.out), i)]; }
  T x(int i) const {
    T value = static_cast<const T*>(job.x)[at(volume(job.in), i)];
    const Bias& bias = job.bias;
    if (!bias.values) return value;
    int channel = bias.along_inner ? inner : (size_t(bias.first) + outer) % bias.channels;
    value = T(float(value) + float(static_cast<const T*>(bias.values)[channel]));
    return bias.relu && value < 0 ? T(0) : value;
  }
  int index(int size, int i, int limit) const {
    int64_t index = static_cast<const int64_t*>(job.indices)[index_at(size, i)];
    require(index >= 0 && index < limit, "index ", index, " is out of range for a plane of ", limit,
            " elements");
    return int(index);
  }
};

template <class Body>
void each_plane(const Job& job, const Device& device, Body body) {
  with_type(job.dtype, [&](auto zero) {
    size_t bytes = (size_t(job.x_count()) + job.y_count()) * sizeof zero;
    parallel_ranges(device, job.outer * job.inner, bytes, [&](int begin, int end) {
      for (int p = begin; p < end; ++p)
        body(Plane<decltype(zero)>{job, p / job.inner, p % job.inner}, zero);
    });
  });
}

template <class Body>
void each_position(const Axes<int>& size, Body body) {
  for (int d = 0, i = 0; d < size[0]; ++d)
    for (int h = 0; h < size[1]; ++h)
      for (int w = 0; w < size[2]; ++w) body(Axes<int>{{d, h, w}}, i++);
}

int flat(const Axes<int>& at, const Axes<int>& size) {
  return (at[0] * size[1] + at[1]) * size[2] + at[2];
}

std::vector<int> sources(const SourceTable& table, const Axes<int>& from, const Axes<int>& to) {
  Axes<std::vector<int>> maps;
  for (int a = 0; a < 3; ++a) maps[a].resize(to[a]), table(a, 0, to[a], maps[a].data());
  std::vector<int> result(volume(to));
  each_position(to, [&](Axes<int> o, int i) {
    result[i] = flat({{maps[0][o[0]], maps[1][o[1]], maps[2][o[2]]}}, from);
  });
  return result;
}

}  // namespace

void max_pool(const Job& job, const Windows& windows, const Device& device) {
  each_plane(job, device, [&](auto plane, auto zero) {
    each_position(job.out, [&](Axes<int> j, int o) {
      Span ds = windows[0].taps(j[0]), hs = windows[1].taps(j[1]), ws = windows[2].taps(j[2]);
      Axes<int> at{{ds.begin, hs.begin, ws.begin}};
      auto best = plane.x(flat(at, job.in));
      for (int d = ds.begin; d < ds.end; d += windows[0].dilation)
        for (int h = hs.begin; h < hs.end; h += windows[1].dilation)
          for (int w = ws.begin; w < ws.end; w += windows[2].dilation) {
            auto value = plane.x(flat({{d, h, w}}, job.in));
            if (value > best || value != value) best = value, at = {{d, h, w}};
          }
      plane.y(o) = best;
      size_t slot = plane.index_at(volume(job.out), o);
      if (job.compact) {
        int code = 0;
        for (int a = 0; a < 3; ++a)
          code = code * windows[a].kernel + (at[a] - windows[a].origin(j[a])) / windows[a].dilation;
        static_cast<uint8_t*>(job.indices)[slot] = code;
      } else if (job.indices) {
        static_cast<int64_t*>(job.indices)[slot] = flat(at, job.in);
      }
    });
  });
}

void scatter(const Job& job, const Windows& windows, Collision collision, const Device& device) {
  int in = volume(job.in), out = volume(job.out);
  each_plane(job, device, [&](auto plane, auto zero) {
    bool sum = collision == Collision::kSum;
    std::vector<Sum<decltype(zero)>> sums(sum ? out : 0);
    for (int o = 0; o < out; ++o) plane.y(o) = zero;
    each_position(job.in, [&](Axes<int> j, int i) {
      int index;
      if (job.compact) {
        int code = static_cast<const uint8_t*>(job.indices)[plane.index_at(in, i)], rest = code;
        Axes<int> at;
        for (int a = 2; a >= 0; rest /= windows[a--].kernel) {
          at[a] = windows[a].origin(j[a]) + rest % windows[a].kernel * windows[a].dilation;
          require(at[a] >= 0 && at[a] < job.out[a], "code ", code, " is out of range");
        }
        require(rest == 0, "code ", code, " is out of range");
        index = flat(at, job.out);
      } else {
        index = plane.index(in, i, out);
        for (int a = 2, rest = index; sum && a >= 0; rest /= job.out[a--]) {
          int at = rest % job.out[a];
          Span meeting = windows[a].meeting({at, at + 1});
          require(j[a] >= meeting.begin && j[a] < meeting.end, "index ", index,
                  " is out of range for its window");
        }
      }
      if (sum)
        sums[index] += plane.x(i);
      else
        plane.y(index) = plane.x(i);
    });
    for (size_t o = 0; o < sums.size(); ++o) plane.y(o) = sums[o];
  });
}

void gather_last(const Job& job, const Device& device) {
  int in = volume(job.in), out = volume(job.out);
  each_plane(job, device, [&](auto plane, auto zero) {
    std::vector<bool> taken(in);
    for (int o = out - 1; o >= 0; --o) {
      int index = plane.index(out, o, in);
      plane.y(o) = taken[index] ? zero : plane.x(index);
      taken[index] = true;
    }
  });
}

void remap(const Job& job, const SourceTable& table, const Device& device) {
  std::vector<int> source = sources(table, job.in, job.out);
  each_plane(job, device, [&](auto plane, auto) {
    for (size_t o = 0; o < source.size(); ++o) plane.y(o) = plane.x(source[o]);
  });
}

void remap_grad(const Job& job, const SourceTable& table, const Device& device) {
  std::vector<int> source = sources(table, job.out, job.in);
  each_plane(job, device, [&](auto plane, auto zero) {
    std::vector<Sum<decltype(zero)>> sums(volume(job.out));
    for (size_t i = 0; i < source.size(); ++i) sums[source[i]] += plane.x(i);
    for (size_t o = 0; o < sums.size(); ++o) plane.y(o) = sums[o];
  });
}

}  // namespace unpool::cpu
