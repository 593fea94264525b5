// Max pooling without indices, where the channels of one position fill a vector: channels last, and
// ONNX Runtime's blocked layout. Values are compared in their own type.
#pragma once

#include "cpu/vector/lanes.h"

namespace unpool::cpu {
namespace {

constexpr int kLeastChannelBytes = 16;

template <class T, int kWidth>
class ChannelPool {
  using V = Vector<T, kWidth>;
  static constexpr int kTogether = 4;  // windows, because each step waits for the one before it

 public:
  ChannelPool(const Job& job, const Windows& windows) : job_(job), windows_(windows) {
    const Window &high = windows[1], &wide = windows[2];
    // Where windows share many rows, each row is pooled along its length once, and kept.
    const bool shares_rows =
        int64_t{high.kernel} * wide.kernel > int64_t{high.stride} * wide.kernel + high.kernel;
    if (shares_rows && job.in[0] == 1 && job.out[0] == 1 && high.dilation == 1)
      kept_rows_ = std::min(high.kernel, high.size);
  }

  void operator()(Span positions, Span rows) {
    const size_t inner = job_.inner, row_length = job_.in[2] * inner;
    const int count = positions.end - positions.begin;
    T* kept = kept_.room_for(kept_rows_ * count * inner);
    int next_to_keep = 0;
    RowCursor at(job_.out, rows.begin);
    for (int row = rows.begin; row < rows.end; ++row, at.advance(job_.out)) {
      const Span ds = windows_[0].taps(at.d), hs = windows_[1].taps(at.h);
      const T* x = static_cast<const T*>(job_.x) + size_t(at.outer) * volume(job_.in) * inner;
      T* y = static_cast<T*>(job_.y) + (size_t(row) * job_.out[2] + positions.begin) * inner;
      if (at.h == 0) next_to_keep = 0;
      rows_.clear();
      for (int d = ds.begin; d < ds.end; d += windows_[0].dilation) {
        for (int h = hs.begin; h < hs.end; h += windows_[1].dilation) {
          const T* source = x + size_t(d * job_.in[1] + h) * row_length;
          T* slot = kept_rows_ ? kept + h % kept_rows_ * count * inner : nullptr;
          if (slot && h >= next_to_keep) pool(&source, 1, windows_[2], positions, slot);
          rows_.push_back(slot ? slot : source);
        }
      }
      next_to_keep = hs.end;
      if (kept_rows_)
        pool(rows_.data(), rows_.size(), {count, count, 1, 1, 0, 1}, {0, count}, y);
      else
        pool(rows_.data(), rows_.size(), windows_[2], positions, y);
    }
  }

 private:
  // For candidates in row-major order: the last NaN wins, or else the first maximum.
  static V better(V best, V later) {
    if constexpr (std::is_floating_point_v<T>) return later != later ? later : larger(later, best);
    return larger(later, best);
  }

  __attribute__((noinline)) void pool(const T* const* rows, size_t row_count, Window window,
                                      Span positions, T* y) const {
    const size_t inner = job_.inner, step = window.dilation * inner, next = window.stride * inner;
    auto reduce = [&](auto windows, int j) __attribute__((always_inline)) {
      const Span taps = window.taps(j);
      const size_t first = taps.begin * inner, end = taps.end * inner;
      for (size_t done = 0; done < inner; done += kWidth) {
        const size_t c = std::min(done, inner - kWidth);  // the last vector may overlap
        V best[windows];
        for (int k = 0; k < windows; ++k) best[k] = load<T, kWidth>(rows[0] + first + c + k * next);
        for (size_t r = 0, i = first + step; r < row_count; ++r, i = first)
          for (const T* row = rows[r] + c; i < end; i += step)
            for (int k = 0; k < windows; ++k)
              best[k] = better(best[k], load<T, kWidth>(row + i + k * next));
        for (int k = 0; k < windows; ++k) store(y + (j + k - positions.begin) * inner + c, best[k]);
      }
    };
    const Span whole = whole_windows(window);
    for (int j = positions.begin, end = std::min(whole.end, positions.end); j < positions.end;) {
      if (j >= whole.begin && j + kTogether <= end) {
        reduce(Constant<kTogether>(), j), j += kTogether;
      } else {
        reduce(Constant<1>(), j++);
      }
    }
  }

  const Job& job_;
  const Windows& windows_;
  size_t kept_rows_ = 0;
  Scratch<T> kept_;
  std::vector<const T*> rows_;
};

template <class T>
void pool_channels_as(const Job& job, const Windows& windows, const Device& device) {
  const int width = std::max(16384 / job.inner, 4);
  auto run = [&](auto lanes) {
    parallel_tiles(job, device, width, [&] { return ChannelPool<T, lanes>(job, windows); });
  };
  job.inner >= kLanes<T> ? run(Constant<kLanes<T>>())
                         : run(Constant<kLeastChannelBytes / sizeof(T)>());
}

// Returns whether the job was one for this kernel.
inline bool pool_channels(const Job& job, const Windows& windows, const Device& device) {
  if (job.indices || job.stage.is_active() || windows[1].is_adaptive() ||
      windows[2].is_adaptive() || job.inner < kLeastChannelBytes / element_size(job.dtype))
    return false;
  switch (job.dtype) {
    case UNPOOL_FLOAT32: return pool_channels_as<float>(job, windows, device), true;
    case UNPOOL_UINT8: return pool_channels_as<uint8_t>(job, windows, device), true;
    case UNPOOL_INT8: return pool_channels_as<int8_t>(job, windows, device), true;
    default: return false;
  }
}

}  // namespace
}  // namespace unpool::cpu
