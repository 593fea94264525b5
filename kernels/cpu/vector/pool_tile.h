// Max pooling with one output in each lane.
//
// A small window is read tap by tap. A window of many rows first has each column reduced, which
// reads x in order whatever the stride; the taps then only read those columns. Without indices
// the columns are bare values, until a Watch raises its alarm.
#pragma once

#include "cpu/vector/reader.h"
#include "cpu/vector/taps.h"

namespace unpool::cpu {
namespace {

template <class T>
class PoolTile {
  using I = Tag<T>;
  static constexpr int kWidth = kLanes<T>, kMostRows = 9, kResultsAtOnce = 512;

  enum Source { kRows, kRowsUntagged, kColumns, kBareColumns };

 public:
  PoolTile(const Job& job, const Windows& windows)
      : job_(job), windows_(windows), reader_(job), plan_(job, windows[2]) {
    auto taps = [&](int axis) { return std::min(windows[axis].kernel, job.in[axis]); };
    int rows = taps(0) * taps(1), stride = job.in[2] / job.out[2];
    bool gathers = job.inner < kWidth && stride > 2;
    bool by_columns = rows > (gathers || taps(2) > 3 ? 3 : kMostRows);
    exact_source_ = by_columns ? kColumns : job.indices ? kRows : kRowsUntagged;
    source_ = !job.indices && rows > 2 ? kBareColumns : exact_source_;
    alike_ = whole_windows(windows[1]);
    int down =
        windows[1].is_adaptive() ? job.in[1] / job.out[1] : std::min(windows[1].stride, job.in[1]);
    row_tag_shift_ = job.compact ? 0 : down * job.in[2];
    row_shift_ = down * job.in[2] * job.inner;
  }

  void operator()(Span positions, Span rows) {
    plan_.cover(positions);
    int outputs = plan_.outputs, row_length = job_.out[2] * job_.inner;
    int batch = outputs == row_length ? ceil_div(kResultsAtOnce, outputs) : 1;
    T* values = values_.room_for(batch * outputs);
    I* tags = tags_.room_for(batch * outputs);
    for (int row = rows.begin; row < rows.end; row += batch) {
      int rows_now = std::min(batch, rows.end - row), count = rows_now * outputs;
      first_output_ = row * row_length + positions.begin * job_.inner;
      reduce_batch(row, rows_now);
      if (source_ == kBareColumns && any(alarm_)) {
        source_ = exact_source_;
        reduce_batch(row, rows_now);
      }
      narrow(job_.dtype, values, count, y(0));
      if (job_.compact) {
        write_tags(static_cast<uint8_t*>(job_.indices), tags, count);
      } else if (job_.indices) {
        write_tags(static_cast<int64_t*>(job_.indices), tags, count);
      }
    }
  }

 private:
  char* y(size_t result) const {
    return static_cast<char*>(job_.y) + (first_output_ + result) * item_;
  }

  void reduce_batch(int first_row, int rows) {
    const int outputs = plan_.outputs;
    RowCursor at(job_.out, first_row);
    for (int done = 0; done < rows; done += stack_) {
      stack_ = at.h < alike_.begin ? 1 : std::clamp(alike_.end - at.h, 1, rows - done);
      read_rows(at, outputs == job_.out[2] * job_.inner);
      if (source_ == kRows) reduce_stack<kRows>(done * outputs);
      if (source_ == kRowsUntagged) reduce_stack<kRowsUntagged>(done * outputs);
      if (source_ == kColumns) reduce_stack<kColumns>(done * outputs);
      if (source_ == kBareColumns) reduce_stack<kBareColumns>(done * outputs);
      at.h += stack_ - 1;
      at.advance(job_.out);
    }
  }

  // Lists the rows of x under a row of outputs, or reduces them to columns. Those of the rest of
  // the stack follow at steps of `row_shift_`.
  void read_rows(const RowCursor& at, bool whole_rows) {
    const Window deep = windows_[0], high = windows_[1];
    const Span ds = deep.taps(at.d), hs = high.taps(at.h);
    const int width = job_.in[2], row_length = width * job_.inner;
    const int tag_step =
        job_.compact ? windows_[2].kernel : std::min(high.dilation, high.size) * width;
    const bool adjacent = whole_rows && high.dilation == 1;  // then one read serves several rows
    const int more_columns = plan_.columns + (stack_ - 1) * row_shift_;
    int count = 0;
    bool fresh = true;
    for (int d = ds.begin; d < ds.end; d += deep.dilation) {
      I tag = !job_.compact
                  ? (d * high.size + hs.begin) * width
                  : (tap_number(deep, at.d, d) * high.kernel + tap_number(high, at.h, hs.begin)) *
                        tag_step;
      for (int h = hs.begin, n = 0; h < hs.end;) {
        if (count == kMostRows)
          reduce_columns(std::exchange(count, 0), std::exchange(fresh, false));
        int together = adjacent ? std::min(hs.end - h, kMostRows - count) : 1;
        const T* first =
            reader_.widened<T>(at.outer, (d * high.size + h) * row_length + plan_.first_column,
                               (together - 1) * row_length + more_columns, scratch_[count]);
        for (int i = 0; i < together; ++i, ++n, ++count, h += high.dilation) {
          rows_[count] = first + i * row_length;
          row_tags_[count] = tag + n * tag_step;
        }
      }
    }
    row_count_ = count;
    if (source_ >= kColumns) reduce_columns(count, fresh);
  }

  void reduce_columns(int rows, bool fresh) {
    source_ == kColumns ? reduce_columns<true>(rows, fresh) : reduce_columns<false>(rows, fresh);
  }

  // The columns of a stack's rows lie `column_pitch()` apart, so that none spills into the next.
  size_t column_pitch() const {
    return plan_.columns == row_shift_ ? row_shift_ : ceil_div(plan_.columns, kWidth) * kWidth;
  }

  template <bool kTagged>
  __attribute__((noinline)) void reduce_columns(int rows, bool fresh) {
    const bool one_run = plan_.columns == row_shift_;
    const size_t runs = one_run ? 1 : stack_, columns = plan_.columns * (one_run ? stack_ : 1);
    const size_t pitch = column_pitch(), shift = row_shift_;
    // Short rows fetch those of the next window; long ones, their own next columns.
    const size_t ahead = !kTagged         ? std::max<size_t>(stack_ * shift, 512)
                         : columns <= 256 ? shift
                                          : 128;
    T* values = column_values_.room_for(stack_ * pitch);
    I* tags = kTagged ? column_tags_.room_for(stack_ * pitch) : nullptr;
    Watch<T> watch[4];
    // Several vectors at a time, because each step waits for the one before it.
    auto reduce_vectors = [&](auto vectors, size_t from, size_t to) __attribute__((always_inline)) {
      Best<T> best[vectors];
      for (int v = 0; v < vectors; ++v) {
        best[v].value = load((fresh ? rows_[0] + from : values + to) + v * kWidth);
        if (kTagged) best[v].tag = fresh ? splat(row_tags_[0]) : load(tags + to + v * kWidth);
        if (!kTagged) watch[v].see(best[v].value);
      }
      for (int v = 0; v < vectors; v += 2) prefetch(rows_[0] + from + v * kWidth, ahead);
      for (int r = fresh; r < rows; ++r) {
        const T* row = rows_[r] + from;
        for (int v = 0; v < vectors; v += 2) prefetch(row + v * kWidth, ahead);
        for (int v = 0; v < vectors; ++v) {
          Vector<T> value = load(row + v * kWidth);
          if (kTagged) best[v].follow_with({value, splat(row_tags_[r])});
          if (!kTagged) watch[v].see(value), best[v].value = larger(best[v].value, value);
        }
      }
      for (int v = 0; v < vectors; ++v) {
        store(values + to + v * kWidth, best[v].value);
        if (kTagged) store(tags + to + v * kWidth, best[v].tag);
      }
    };
    for (size_t run = 0; run < runs; ++run) {
      size_t from = run * shift, to = run * pitch, end = to + columns;
      for (; to + 3 * kWidth < end; from += 4 * kWidth, to += 4 * kWidth)
        reduce_vectors(Constant<4>(), from, to);
      if (to + 2 * kWidth < end) {
        reduce_vectors(Constant<3>(), from, to);
      } else if (to + kWidth < end) {
        reduce_vectors(Constant<2>(), from, to);
      } else if (to < end) {
        reduce_vectors(Constant<1>(), from, to);
      }
    }
    if (!kTagged)
      alarm_ |= watch[0].alarm() | watch[1].alarm() | watch[2].alarm() | watch[3].alarm();
  }

  template <Source kSource>
  void reduce_stack(size_t result) {
    for (const Taps<I>& taps : plan_.taps) {
      switch (taps.spacing) {
        case kAdjacent: reduce<kSource, kAdjacent>(taps, result); break;
        case kEveryOther: reduce<kSource, kEveryOther>(taps, result); break;
        case kInOneVector: reduce<kSource, kInOneVector>(taps, result); break;
        case kInTwoVectors: reduce<kSource, kInTwoVectors>(taps, result); break;
        case kApart: reduce<kSource, kApart>(taps, result); break;
      }
    }
  }

  template <Source kSource, Spacing kSpacing>
  void reduce(const Taps<I>& taps, size_t result) {
    // The commonest widths are unrolled.
    if constexpr (sizeof(T) == 4 && kSource != kColumns && kSpacing != kApart) {
      if (taps.count == 2) return reduce<kSource, kSpacing>(taps, Constant<2>(), result);
      if (taps.count == 3) return reduce<kSource, kSpacing>(taps, Constant<3>(), result);
    }
    reduce<kSource, kSpacing>(taps, taps.count, result);
  }

  template <Source kSource, Spacing kSpacing, class Count>
  __attribute__((noinline)) void reduce(const Taps<I>& taps, Count count, size_t result) {
    using Cursor = TapCursor<I, kSpacing>;
    constexpr bool kTagged = kSource == kRows || kSource == kColumns;
    const Cursor start(taps, plan_.step(), plan_.tag_step());
    const size_t rows = row_count_, vectors = taps.vectors, shift = taps.shift;
    const size_t stack = stack_, outputs = plan_.outputs;
    const size_t row_shift = kSource < kColumns ? row_shift_ : column_pitch();
    const size_t ahead = std::max<size_t>(stack * row_shift, 512);
    const size_t item = item_, index_item = job_.compact ? 1 : 8;
    const size_t first_index = first_output_ * index_item + 1024;
    const char *first_y = y(0), *indices = static_cast<char*>(job_.indices);
    const Vector<I> tag_shift = splat<I>(taps.tag_shift), row_tag_shift = splat<I>(row_tag_shift_);
    const T* column_values = column_values_.data();
    const I* column_tags = column_tags_.data();
    T* values = values_.data();
    I* tags = tags_.data();

    auto best_of_columns = [&](size_t from) __attribute__((always_inline)) {
      Cursor tap = start;
      auto candidate = [&] {
        return Best<T>{tap.pick(column_values + from), tap.pick(column_tags + from) + tap.tag}
            .flipped();
      };
      Best<T> best = candidate();
      for (int t = 1; t < count; ++t) tap.advance(), best.merge(candidate());
      return best.flipped();
    };
    auto largest_of_columns = [&](size_t from) __attribute__((always_inline)) {
      const T* columns = column_values + from;
      Cursor tap = start;
      Vector<T> value = tap.pick(columns);
      for (int t = 1; t < count; ++t) tap.advance(), value = larger(value, tap.pick(columns));
      return Best<T>{value};
    };
    auto best_in_row = [&](size_t r, size_t from) __attribute__((always_inline)) {
      const T* row = rows_[r] + from;
      prefetch(row, ahead);
      Cursor tap = start;
      Best<T> best{tap.pick(row), tap.tag};
      for (int t = 1; t < count; ++t) tap.advance(), best.follow_with({tap.pick(row), tap.tag});
      return Best<T>{best.value, best.tag + row_tags_[r]};
    };
    auto best_of_rows = [&](size_t from) __attribute__((always_inline)) {
      Best<T> best = best_in_row(0, from);
      for (size_t r = 1; r < rows; ++r) best.follow_with(best_in_row(r, from));
      return best;
    };

    Vector<I> row_tag{};
    for (size_t s = 0; s < stack; ++s, result += outputs, row_tag += row_tag_shift) {
      Vector<I> tag = row_tag;
      size_t to = result + taps.output, from = s * row_shift;
      for (size_t v = 0; v < vectors; ++v, to += kWidth, from += shift, tag += tag_shift) {
        prefetch(first_y, to * item + 512);
        if (kTagged) prefetch(indices, first_index + to * index_item);
        Best<T> best = kSource < kColumns    ? best_of_rows(from)
                       : kSource == kColumns ? best_of_columns(from)
                                             : largest_of_columns(from);
        store(values + to, Cursor::in_order(best.value));
        if (kTagged) store(tags + to, Cursor::in_order(best.tag) + tag);
      }
    }
  }

  template <class Index>
  void write_tags(Index* indices, const I* tags, int count) const {
    if (!job_.planar_indices) return convert<I, Index>(tags, count, indices + first_output_);
    IndexLayout layout(job_, job_.out);
    for (int i = 0, plane = volume(job_.out); i < count; i += job_.inner) {
      int position = (first_output_ + i) / job_.inner;
      Index* first = indices + layout.at(position / plane, position % plane, 0);
      for (int c = 0; c < job_.inner; ++c) first[c * layout.channel_step] = tags[i + c];
    }
  }

  const Job& job_;
  const Windows& windows_;
  const int item_ = element_size(job_.dtype);
  Reader reader_;
  TapPlan<I> plan_;
  Source source_, exact_source_;
  Vector<I> alarm_{};
  // Rows of outputs within `alike_` differ only by shifts, so a stack of them is done at once.
  Span alike_{0, 0};
  int row_shift_, row_tag_shift_, stack_ = 1;

  Scratch<char> scratch_[kMostRows];
  const T* rows_[kMostRows];
  I row_tags_[kMostRows];  // the depth's and the height's share of the index or code
  int row_count_ = 0;
  Scratch<T> column_values_, values_;
  Scratch<I> column_tags_, tags_;
  int first_output_ = 0;  // the element of y that `values_` starts at
};

template <class T>
void pool_tiles(const Job& job, const Windows& windows, const Device& device) {
  // A tile is at least a window wide, so that few columns are read by two tiles.
  const Window& window = windows[2];
  int stride = window.is_adaptive() ? ceil_div(window.size, window.count) : window.stride;
  int width = std::max(std::max(4096 / job.inner, window.reach()) / stride, 1);
  width = ceil_div(job.out[2], std::max(job.out[2] / width, 1));
  parallel_tiles(job, device, width, [&] { return PoolTile<T>(job, windows); });
}

}  // namespace
}  // namespace unpool::cpu
