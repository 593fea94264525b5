// Copying by a map, in bytes, so that one kernel serves every type and layout.
//
// The map of a tile's width becomes a list of moves, which is then played for each row.
#pragma once

#include "cpu/vector/reader.h"

namespace unpool::cpu {
namespace {

class RowMoves {
  static constexpr size_t kShuffleBytes = 16, kLongestInlineCopy = 512;
  using Bytes = Vector<char, kShuffleBytes>;

  // A shuffle that is made several times, reading `shift` further on each time. With no times, a
  // plain copy.
  struct Move {
    Bytes picks;
    ptrdiff_t from, shift;
    size_t length, times;
  };

 public:
  // `unit` is the bytes of one position.
  RowMoves(const SourceTable& table, Span positions, size_t unit) : unit_(unit) {
    std::vector<int> sources;
    plan(table, positions.begin, positions.end - positions.begin, sources);
    for (Move& move : moves_) move.from -= span_.begin * unit;
  }

  // The positions of x that a row must hold.
  Span sources() const { return span_; }

  // Writes the row at `to`, and with kTwice also `pitch` further on. May read a vector past `row`,
  // and spoil the bytes past the result that lie within `room` of its start.
  template <bool kTwice>
  void play(const char* row, char* to, size_t room, size_t pitch) const {
    const char* limit = to + room;
    auto put = [pitch](char* at, const void* bytes, size_t count) {
      std::memcpy(at, bytes, count);
      if (kTwice) std::memcpy(at + pitch, bytes, count);
    };
    for (const Move& move : moves_) {
      const char* from = row + move.from;
      const size_t length = move.length;
      if (size_t times = move.times) {
        const Bytes picks = move.picks;
        const ptrdiff_t shift = move.shift;
        size_t spilling = times;
        while (spilling && size_t(limit - to) < (spilling - 1) * length + kShuffleBytes) --spilling;
        times -= spilling;
        // Stores to one cache line are fastest one after the other.
        for (; length == kShuffleBytes && spilling >= 4; spilling -= 4, to += 4 * length) {
          Bytes line[4];
          for (Bytes& bytes : line)
            bytes = shuffle(load<char, kShuffleBytes>(from), picks), from += shift;
          for (size_t copy = 0; copy <= kTwice; ++copy) {
            prefetch(to + copy * pitch, 2 * pitch + 1024);
            for (int i = 0; i < 4; ++i) store(to + copy * pitch + i * length, line[i]);
          }
        }
        for (; spilling; --spilling, from += shift, to += length) {
          Bytes bytes = shuffle(load<char, kShuffleBytes>(from), picks);
          put(to, &bytes, kShuffleBytes);
        }
        for (; times; --times, from += shift, to += length) {
          Bytes bytes = shuffle(load<char, kShuffleBytes>(from), picks);
          put(to, &bytes, length);
        }
        continue;
      }
      if (length <= kLongestInlineCopy && size_t(limit - to) >= length + kVectorBytes) {
        for (size_t at = 0; at < length; at += kVectorBytes) {
          Vector<char> bytes = load(from + at);
          put(to + at, &bytes, kVectorBytes);
        }
      } else {
        put(to, from, length);
      }
      to += length;
    }
  }

 private:
  void plan(const SourceTable& table, int first, int count, std::vector<int>& sources) {
    if (table.unit_steps && count > 64) {
      int begin, end;
      table.fill(2, first, 1, &begin);
      table.fill(2, first + count - 1, 1, &end);
      if (end - begin == count - 1) return cover(begin, end), add_copy(begin, count);
      plan(table, first, count / 2, sources);
      return plan(table, first + count / 2, count - count / 2, sources);
    }
    sources.resize(count);
    table.fill(2, first, count, sources.data());
    int low = sources[0], high = low;
    for (int source : sources) low = std::min(low, source), high = std::max(high, source);
    cover(low, high);
    for (int i = 0; i < count;) i += add_move(&sources[i], count - i);
  }

  void cover(int low, int high) {
    span_ = {std::min(span_.begin, low), std::max(span_.end, high + 1)};
  }

  void add_copy(int source, int count) {
    ptrdiff_t from = source * unit_;
    Move* last = moves_.empty() ? nullptr : &moves_.back();
    if (last && !last->times && last->from + ptrdiff_t(last->length) == from) {
      last->length += count * unit_;
    } else {
      moves_.push_back(Move{Bytes{}, from, 0, count * unit_, 0});
    }
  }

  // For as many of the `count` positions as one move can take, which it returns.
  int add_move(const int* sources, int count) {
    const int most = kShuffleBytes / unit_;
    int n = 1;
    while (n < count && sources[n] == sources[0] + n) ++n;
    if (n >= most) return add_copy(sources[0], n), n;

    int low = sources[0], high = low;
    for (n = 1; n < std::min(most, count); ++n) {
      if (std::max(high, sources[n]) - std::min(low, sources[n]) >= most) break;
      low = std::min(low, sources[n]), high = std::max(high, sources[n]);
    }
    // A shuffle that ends where the source changes is likelier to repeat.
    while (n < count && sources[n - 1] == sources[n] && sources[n] != sources[0]) --n;
    low = *std::min_element(sources, sources + n);
    int shift = n < count ? sources[n] - sources[0] : 0, end = n;
    while (end < count && sources[end] - sources[end - n] == shift) ++end;
    end -= end % n;
    if (end > n && end < count && shift && sources[end - 1] == sources[end]) end -= n;

    Move& move = moves_.emplace_back(Move{Bytes{}, ptrdiff_t(low * unit_), shift * ptrdiff_t(unit_),
                                          n * unit_, size_t(end / n)});
    for (size_t i = 0, byte = 0; i < size_t(n); ++i)
      for (size_t b = 0; b < unit_; ++b) move.picks[byte++] = (sources[i] - low) * unit_ + b;
    return move.times * n;
  }

  size_t unit_;
  Span span_{std::numeric_limits<int>::max(), 0};
  std::vector<Move> moves_;
};

class TileCopier {
 public:
  TileCopier(const Job& job, const SourceTable& table, const int* depths, const int* heights)
      : job_(job), table_(table), depths_(depths), heights_(heights), reader_(job) {}

  void operator()(Span positions, Span rows) {
    const size_t unit = size_t(job_.inner) * element_size(job_.dtype), pitch = job_.out[2] * unit;
    const size_t bytes = (positions.end - positions.begin) * unit;
    const RowMoves moves(table_, positions, unit);
    const Span sources = moves.sources();
    const int count = (sources.end - sources.begin) * job_.inner;
    char* to = static_cast<char*>(job_.y) + rows.begin * pitch + positions.begin * unit;
    RowCursor at(job_.out, rows.begin);
    for (int left = rows.end - rows.begin; left > 0; at.advance(job_.out)) {
      // The rows up to the end of this layer.
      const int *height = heights_ + at.h, *end = height + std::min(left, job_.out[1] - at.h);
      const int outer = at.outer, row_length = job_.in[2] * job_.inner;
      const int first = depths_[at.d] * job_.in[1] * row_length + sources.begin * job_.inner;
      at.h += end - height - 1;
      while (height < end) {
        const char* from = reader_.stored(outer, first + *height * row_length, count, scratch_);
        if (height + 1 < end && height[0] == height[1]) {
          moves.play<true>(from, to, bytes, pitch);
          height += 2, left -= 2, to += 2 * pitch;
        } else {
          moves.play<false>(from, to, bytes == pitch ? left * pitch : bytes, 0);
          height += 1, left -= 1, to += pitch;
        }
      }
    }
  }

 private:
  const Job& job_;
  const SourceTable& table_;
  const int *depths_, *heights_;
  Reader reader_;
  Scratch<char> scratch_;
};

inline void run_remap(const Job& job, const SourceTable& table, const Device& device) {
  std::vector<int> depths(job.out[0]), heights(job.out[1]);
  table.fill(0, 0, job.out[0], depths.data());
  table.fill(1, 0, job.out[1], heights.data());
  // A tile's moves stay in the cache. Plain copies have few.
  int64_t tile_bytes = table.unit_steps ? 1 << 20 : 16 << 10;
  int64_t row_bytes = int64_t{job.out[2]} * job.inner * element_size(job.dtype);
  int width = ceil_div<int64_t>(job.out[2], ceil_div(row_bytes, tile_bytes));
  parallel_tiles(job, device, width,
                 [&] { return TileCopier(job, table, depths.data(), heights.data()); });
}

}  // namespace
}  // namespace unpool::cpu
