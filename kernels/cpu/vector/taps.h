// Where along a row each vector of a pool's outputs has its taps.
// A column is an element of a row, so it counts positions and channels.
#pragma once

#include "cpu/vector/best.h"

namespace unpool::cpu {
namespace {

// How the columns of one tap lie across the lanes. Under the first two, all lanes have every tap.
enum Spacing { kAdjacent, kEveryOther, kInOneVector, kInTwoVectors, kApart };

// A lane with fewer taps than the others repeats its last one, which changes no result.
template <class I>
struct Taps {
  static constexpr int kWidth = kLanes<I>;
  I first[kWidth], last[kWidth];          // columns
  I first_tag[kWidth], last_tag[kWidth];  // the width's share of the index or code
  int lowest_first, lowest_last, count;
  Spacing spacing;
  int output;                     // the first lane's, within the tile
  int vectors, shift, tag_shift;  // so many vectors in a row differ only by these shifts
};

// The number of the tap at `at` within window j, which a code is made of.
inline int tap_number(const Window& window, int j, int at) {
  return window.dilation == 1 ? at - window.origin(j) : (at - window.origin(j)) / window.dilation;
}

template <class I>
class TapPlan {
  static constexpr int kWidth = kLanes<I>;

 public:
  TapPlan(const Job& job, const Window& window)
      : job_(job), window_(window), dilation_(std::min(window.dilation, window.size)) {}

  int first_column, columns, outputs;  // of the tile; Taps count columns from the first
  std::vector<Taps<I>> taps;

  int step() const { return dilation_ * job_.inner; }
  int tag_step() const { return job_.compact ? 1 : dilation_; }

  void cover(Span positions) {
    int inner = job_.inner;
    start_ = window_.is_adaptive() ? window_.taps(positions.begin).begin
                                   : std::max(window_.origin(positions.begin), 0);
    first_column = start_ * inner;
    columns = (window_.taps(positions.end - 1).end - start_) * inner;
    outputs = (positions.end - positions.begin) * inner;
    Span whole = whole_windows(window_);
    taps.clear();
    for (int output = 0; output < outputs; output += taps.back().vectors * kWidth) {
      int j = positions.begin + output / inner, channel = output % inner;
      Taps<I>& next = taps.emplace_back(describe(j, channel, std::min(kWidth, outputs - output)));
      next.output = output;
      int alike = inner - channel;
      if (inner == 1 && j >= whole.begin) alike = std::min(whole.end, positions.end) - j;
      next.vectors = std::max(alike / kWidth, 1);
      if (next.vectors == 1) continue;
      next.shift = inner == 1 ? kWidth * window_.stride : kWidth;
      next.tag_shift = inner == 1 && !job_.compact ? next.shift : 0;
    }
    // The last vector may spill into the results of the next row, so it must come first.
    std::rotate(taps.begin(), taps.end() - 1, taps.end());
  }

 private:
  Taps<I> describe(int j, int channel, int lanes) const {
    Taps<I> taps{};
    Span span = window_.taps(j);
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lane > 0 && lane < lanes && ++channel == job_.inner)
        channel = 0, span = window_.taps(++j);
      int more = span.end - 1 - span.begin;
      if (dilation_ > 1) more /= dilation_;
      taps.first[lane] = (span.begin - start_) * job_.inner + channel;
      taps.last[lane] = taps.first[lane] + more * step();
      taps.first_tag[lane] = job_.compact ? tap_number(window_, j, span.begin) : span.begin;
      taps.last_tag[lane] = taps.first_tag[lane] + more * tag_step();
      taps.count = std::max(taps.count, more + 1);
    }
    taps.lowest_first = *std::min_element(taps.first, taps.first + kWidth);
    taps.lowest_last = *std::min_element(taps.last, taps.last + kWidth);
    bool adjacent = true, every_other = true;
    int spread = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      int first = taps.first[lane] - taps.lowest_first, last = taps.last[lane] - taps.lowest_last;
      adjacent &= first == lane && last == lane;
      every_other &= first == 2 * lane && last == 2 * lane;
      spread = std::max({spread, first, last});
    }
    taps.spacing = adjacent              ? kAdjacent
                   : every_other         ? kEveryOther
                   : spread < kWidth     ? kInOneVector
                   : spread < 2 * kWidth ? kInTwoVectors
                                         : kApart;
    return taps;
  }

  const Job& job_;
  const Window& window_;
  int dilation_, start_;
};

// Steps through the taps of one vector of outputs.
template <class I, Spacing kSpacing>
class TapCursor {
  static constexpr int kWidth = kLanes<I>;
  static constexpr bool kRegular = kSpacing <= kEveryOther;

 public:
  TapCursor(const Taps<I>& taps, int step, int tag_step)
      : tag(in_order(load(taps.first_tag))),
        columns_(load(taps.first)),
        steps_(splat<I>(step)),
        tag_steps_(splat<I>(tag_step)),
        turn_(load(taps.last) - steps_),
        tag_turn_(load(taps.last_tag) - tag_steps_),
        lowest_(taps.lowest_first),
        lowest_last_(taps.lowest_last),
        step_(step) {}

  Vector<I> tag;

  void advance() {
    lowest_ = kRegular ? lowest_ + step_ : std::min(lowest_ + step_, lowest_last_);
    tag = (kRegular ? tag : lower(tag, tag_turn_)) + tag_steps_;
    if (!kRegular) columns_ = lower(columns_, turn_) + steps_;
  }

  template <class E>
  Vector<E> pick(const E* row) const {
    if (kSpacing == kApart) return make_vector<kWidth>([&](int i) { return row[columns_[i]]; });
    Vector<E> low = load(row + lowest_);
    if (kSpacing == kAdjacent) return low;
    if (kSpacing == kInOneVector) return shuffle(low, columns_ - I(lowest_));
    Vector<I> picks = kSpacing == kEveryOther ? 2 * lane_order() : columns_ - I(lowest_);
    return shuffle(low, load(row + lowest_ + kWidth), picks);
  }

  // Puts picked lanes into the order of the outputs, or back.
  template <class V>
  static V in_order(V lanes) {
    return kSpacing == kEveryOther ? shuffle(lanes, lane_order()) : lanes;
  }

 private:
  // x86 shuffles fastest within 16 bytes, which swaps the middle quarters of every other column.
  static Vector<I> lane_order() {
    return make_vector<kWidth>([](int lane) {
      int quarter = kVectorBytes == 32 ? lane * 4 / kWidth : 0;
      return I(lane + ((quarter == 1) - (quarter == 2)) * kWidth / 4);
    });
  }

  Vector<I> columns_, steps_, tag_steps_, turn_, tag_turn_;
  size_t lowest_, lowest_last_, step_;
};

}  // namespace
}  // namespace unpool::cpu
