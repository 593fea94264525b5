// Max pooling without indices, where the channels of one position fill a vector: channels last, and
// ONNX Runtime's blocked layout. Values are compared in their own type.
#pragma once

#include "cpu/vector/lanes.h"

#ifndef UNPOOL_WIDEST_VECTOR_BYTES
#define UNPOOL_WIDEST_VECTOR_BYTES UNPOOL_VECTOR_BYTES
#endif

namespace unpool::cpu {
namespace {

constexpr int kLeastChannelBytes = 16;

template <class T, int kWidth>
class ChannelPool {
  using V = Vector<T, kWidth>;
  static constexpr int kTogether = 4;  // windows, because each step waits for the one before it

  static constexpr int kLine = 64 / sizeof(T), kMostFetchedPositions = 9;

 public:
  ChannelPool(const Job& job, const Windows& windows) : job_(job), windows_(windows) {
    const Window &high = windows[1], &wide = windows[2];
    // Where windows share many rows, each row is pooled along its length once, and kept.
    const bool shares_rows =
        int64_t{high.kernel} * wide.kernel > int64_t{high.stride} * wide.kernel + high.kernel;
    if (shares_rows && job.in[0] == 1 && job.out[0] == 1 && high.dilation == 1)
      kept_rows_ = std::min(high.kernel, high.size);
    else if (int64_t{high.stride} * wide.stride <= kMostFetchedPositions)
      fetched_per_window_ = size_t(job.inner) * high.stride * wide.stride;
  }

  void operator()(Span positions, Span rows) {
    const size_t inner = job_.inner, row_length = job_.in[2] * inner;
    const int count = positions.end - positions.begin;
    // A vector that straddles two cache lines takes twice as long to read.
    T* kept = kept_.room_for(kept_rows_ * count * inner + kLine);
    kept += -uintptr_t(kept) / sizeof(T) % kLine;
    bool kept_nan = false;
    plan(positions);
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
          T* slot =
              kept_rows_ ? kept + unsigned(h) % unsigned(kept_rows_) * count * inner : nullptr;
          if (slot && h >= next_to_keep) kept_nan |= pool_rows(&source, 1, slot);
          rows_.push_back(slot ? slot : source);
        }
      }
      next_to_keep = hs.end;
      upcoming_ = x + (size_t(ds.begin) * job_.in[1] + hs.end) * row_length;
      if (!kept_rows_)
        pool_rows(rows_.data(), rows_.size(), y);
      else if (kept_nan)
        pool<Nan::kDetect>(rows_.data(), rows_.size(), count, inner, y);
      else
        pool<Nan::kAbsent>(rows_.data(), rows_.size(), count, inner, y);
    }
  }

 private:
  // What `reduce` does about NaN: nothing, tell whether there may have been one, or let it win.
  enum class Nan { kAbsent, kDetect, kWins };

  // Adjacent windows that differ only by a shift, and so share one list of taps.
  struct Run {
    Span columns;  // of the first
    int count;
  };

  void plan(Span positions) {
    const Span whole = whole_windows(windows_[2]);
    runs_.clear();
    for (int j = positions.begin; j < positions.end; j += runs_.back().count) {
      const int count = j < whole.begin ? 1 : std::max(std::min(whole.end, positions.end) - j, 1);
      runs_.push_back({windows_[2].taps(j), count});
    }
  }

  // Pools rows of x into one. This and `pool` return whether there may have been a NaN.
  bool pool_rows(const T* const* rows, size_t row_count, T* y) {
    const Window& window = windows_[2];
    const size_t inner = job_.inner;
    const T** taps = taps_.room_for(row_count * std::min(window.kernel, window.size));
    bool met_nan = false;
    for (const auto& [columns, count] : runs_) {
      size_t tap_count = 0;
      for (size_t r = 0; r < row_count; ++r)
        for (int w = columns.begin; w < columns.end; w += window.dilation)
          taps[tap_count++] = rows[r] + w * inner;
      met_nan |= pool<Nan::kDetect>(taps, tap_count, count, window.stride * inner, y);
      y += count * inner;
    }
    return met_nan;
  }

  template <Nan kNan>
  bool pool(const T* const* taps, size_t tap_count, size_t count, size_t next, T* y) {
    const bool met_nan = count < kTogether
                             ? reduce<1, kNan>(taps, tap_count, count, next, y)
                             : reduce<kTogether, kNan>(taps, tap_count, count, next, y);
    if (met_nan) reduce<1, Nan::kWins>(taps, tap_count, count, next, y);
    return met_nan;
  }

  // The first maximum wins, or with Nan::kWins the last NaN. A sum of all candidates detects one.
  template <int kWindows, Nan kNan>
  __attribute__((noinline)) bool reduce(const T* const* taps, size_t tap_count, size_t count,
                                        size_t next, T* y) {
    constexpr bool kHasNan = std::is_floating_point_v<T> && kNan == Nan::kDetect;
    const size_t inner = job_.inner;
    V sums[kWindows] = {};
    // The last windows, and the last vector of channels, may overlap those before them.
    for (size_t windows_done = 0; windows_done < count; windows_done += kWindows) {
      const size_t j = std::min(windows_done, count - kWindows);
      for (size_t i = 0; i < kWindows * fetched_per_window_; i += kLine) prefetch(upcoming_, i);
      upcoming_ += kWindows * fetched_per_window_;
      for (size_t channels_done = 0; channels_done < inner; channels_done += kWidth) {
        const size_t c = std::min(channels_done, inner - kWidth), shift = j * next + c;
        V best[kWindows];
        for (int k = 0; k < kWindows; ++k) {
          best[k] = load<T, kWidth>(taps[0] + shift + k * next);
          if (kHasNan) sums[k] += best[k];
        }
        for (size_t t = 1; t < tap_count; ++t) {
          for (int k = 0; k < kWindows; ++k) {
            const V value = load<T, kWidth>(taps[t] + shift + k * next);
            best[k] = larger(value, best[k]);
            if (kNan == Nan::kWins) best[k] = value != value ? value : best[k];
            if (kHasNan) sums[k] += value;
          }
        }
        for (int k = 0; k < kWindows; ++k) store(y + (j + k) * inner + c, best[k]);
      }
    }
    for (int k = 1; k < kWindows; ++k) sums[0] += sums[k];
    const auto words = __builtin_bit_cast(Vector<uint64_t, sizeof(V) / 8>, sums[0] != sums[0]);
    uint64_t any_nan = 0;
    for (size_t i = 0; i < sizeof(V) / 8; ++i) any_nan |= words[i];
    return any_nan;
  }

  const Job& job_;
  const Windows& windows_;
  size_t kept_rows_ = 0;
  // The taps are not read in order, which misleads the processor, so the next rows are asked for.
  const T* upcoming_ = nullptr;
  size_t fetched_per_window_ = 0;
  Scratch<T> kept_;
  Scratch<const T*> taps_;
  std::vector<const T*> rows_;
  std::vector<Run> runs_;
};

template <class T>
void pool_channels_as(const Job& job, const Windows& windows, const Device& device) {
  const int width = std::max(16384 / job.inner, 4);
  auto run = [&](auto lanes) {
    parallel_tiles(job, device, width, [&] { return ChannelPool<T, lanes>(job, windows); });
  };
  constexpr int kWidest = UNPOOL_WIDEST_VECTOR_BYTES / sizeof(T);
  if (job.inner >= kWidest) return run(Constant<kWidest>());
  if (job.inner >= kLanes<T>) return run(Constant<kLanes<T>>());
  run(Constant<kLeastChannelBytes / sizeof(T)>());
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
