// The fused pass (see core/fused_job.h). A task takes a few channels that lie side by side, and
// works through a tile of each of some rows in a buffer of floats.
#pragma once

#include "cpu/vector/linear.h"
#include "cpu/vector/moments.h"
#include "cpu/vector/stage.h"

namespace unpool::cpu {
namespace {

// Channels of one part that are neighbours in memory. Without a part they are the appended zeros.
struct ChannelGroup {
  const Part* part;
  int channel, output_channel, lanes;
};

inline std::vector<ChannelGroup> channel_groups(const FusedJob& job) {
  const int width = std::min(job.x.view.block, 128);
  std::vector<ChannelGroup> groups;
  auto add = [&](const Part* part, int first, int count) {
    for (int c = 0; c < count; c += width)
      groups.push_back({part, c, first + c, std::min(width, count - c)});
  };
  job.for_each_part([&](const Part& part) { add(&part, part.first, part.channels); });
  add(nullptr, job.channels(), job.output_channels - job.channels());
  return groups;
}

// Where the positions of a tile lie in a row of a tensor, as runs of neighbouring elements.
class RowRuns {
 public:
  struct Run {
    int64_t offset;
    int at, length;
  };
  // Those shorter than a vector are listed element by element, in `singles`.
  std::vector<Run> runs, singles;

  // `offset(o)` is negative for a position that is left out, and `is_linear` if it grows by equal
  // steps. Of a position's lanes the first `used` are taken.
  template <class Offset>
  void plan(Span positions, int lanes, int used, bool is_linear, Offset offset) {
    runs.clear(), singles.clear();
    const int length = (positions.end - positions.begin) * lanes;
    if (is_linear && offset(positions.end - 1) + used == offset(positions.begin) + length &&
        used == lanes)
      return add({offset(positions.begin), 0, length});
    Run run{};
    for (int o = positions.begin, at = 0; o < positions.end; ++o, at += lanes) {
      const int64_t next = offset(o);
      if (next < 0) continue;
      if (run.offset + run.length == next && run.at + run.length == at)
        run.length += used;
      else
        add(std::exchange(run, {next, at, used}));
    }
    add(run);
  }

  bool is_one_run(int length) const { return runs.size() == 1 && runs[0].length == length; }

 private:
  void add(const Run& run) {
    if (run.length >= kLanes<float>) return runs.push_back(run);
    for (int i = 0; i < run.length; ++i) singles.push_back({run.offset + i, run.at + i, 1});
  }
};

// `count` is at least that of a vector.
inline void copy_floats(const float* from, int count, float* to) {
  const int last = count - kLanes<float>;
  for (int i = 0; i < last; i += kLanes<float>) store(to + i, load(from + i));
  store(to + last, load(from + last));
}

constexpr int kTileElements = 2048;

class FusedTask {
  // A row of the output, and the row that it is a copy of before the pad.
  struct Row {
    Axes<int> out, at;
  };

 public:
  explicit FusedTask(const FusedJob& job) : job_(job), item_(element_size(job.dtype)) {}

  // `sums` is null unless the job has a norm.
  void run(int sample, const ChannelGroup& group, Span positions, Span rows, LaneSums* sums) {
    sample_ = sample, group_ = group, positions_ = positions;
    count_ = (positions.end - positions.begin) * group.lanes;
    residual_lanes_ =
        job_.residual.data && group.part
            ? std::clamp(job_.residual.channels - group.output_channel, 0, group.lanes)
            : 0;
    plan();
    const bool has_residual = residual_lanes_ > 0, is_post = job_.residual_is_post;
    has_pre_ = group.part && (group.part->stage.is_active() || (has_residual && !is_post));
    has_post_ = group.part && (job_.post.is_active() || (has_residual && is_post));
    if (has_pre_) pre_.prepare(group.part->stage, job_.dtype, sample, group.channel, group.lanes);
    if (has_post_) post_.prepare(job_.post, job_.dtype, sample, group.output_channel, group.lanes);

    // Short rows are worked on several at a time.
    const size_t batch = std::max(kTileElements / count_, 1);
    RowCursor cursor(job_.output_size(), rows.begin);
    for (int row = rows.begin; row < rows.end;) {
      rows_.resize(std::min<size_t>(batch, rows.end - row));
      for (Row& each : rows_) {
        each = {{{cursor.d, cursor.h, 0}},
                {{job_.border[0].source(cursor.d), job_.border[1].source(cursor.h), 0}}};
        cursor.advance(job_.output_size()), ++row;
      }
      run_rows(sums);
    }
  }

 private:
  void run_rows(LaneSums* sums) {
    const int total = int(rows_.size()) * count_;
    const bool moves = group_.part == &job_.x, unpools = moves && job_.resample == kUnpool;
    const bool resizes = moves && job_.resample == kLinear;
    // Tensors are read and written in place where they can be, and else through `buffer`.
    float* const buffer = values_.room_for(total + LaneSums::kSlots);
    const int64_t y_start = job_.y.data ? job_.y.start(sample_, group_.output_channel) : 0;
    auto y_offset = [&](const Row& row) { return y_start + job_.y.offset(row.out); };
    float* const y = job_.y.data ? in_place(job_.y, y_runs_, y_offset) : nullptr;
    float* const result = y ? y : buffer;

    const float* values = buffer;
    if (!group_.part) {
      std::fill_n(buffer, total, 0.0f);
    } else if (unpools) {
      chosen_.assign(total, false);
      for (size_t r = 0; r < rows_.size(); ++r) unpool(rows_[r].at, int(r) * count_, buffer);
    } else if (resizes) {
      for (size_t r = 0; r < rows_.size(); ++r)
        linear_.resize(job_, sample_, group_.channel, rows_[r].at, has_pre_ ? &pre_ : nullptr,
                       buffer + r * count_);
    } else {
      const View& view = group_.part->view;
      const int64_t start = view.start(sample_, group_.channel);
      values = read(view, source_runs_, has_pre_ || has_post_ ? buffer : result, [&](auto& row) {
        return start + (moves ? resampled_offset(0, row.at[0]) + resampled_offset(1, row.at[1])
                              : view.offset(row.at));
      });
    }
    const float* residual = nullptr;
    if (residual_lanes_ > 0) {
      float* room = residual_.room_for(total);
      if (residual_lanes_ < group_.lanes) std::fill_n(room, total, 0.0f);
      const int64_t start = job_.residual.start(sample_, group_.output_channel);
      residual = read(job_.residual, residual_runs_, room,
                      [&](const Row& row) { return start + job_.residual.offset(row.at); });
    }
    if (has_pre_ && !resizes) {
      float* to = has_post_ || unpools ? buffer : result;
      pre_.apply(values, job_.residual_is_post ? nullptr : residual, to, total);
      values = to;
    }
    if (unpools)
      for (int i = 0; i < total; ++i) buffer[i] = chosen_[i] ? buffer[i] : 0.0f;
    for (size_t r = 0; job_.intermediate.data && r < rows_.size(); ++r) {
      const auto& [out, at] = rows_[r];
      if (job_.border[0].is_inside(out[0]) && job_.border[1].is_inside(out[1]))
        write(job_.intermediate, at, intermediate_runs_, values + r * count_);
    }
    if (has_post_) {
      post_.apply(values, job_.residual_is_post ? residual : nullptr, result, total);
      values = result;
    }
    for (size_t r = 0; job_.y.data && values != y && r < rows_.size(); ++r)
      write(job_.y, rows_[r].out, y_runs_, values + r * count_);
    if (!sums) return;
    if (job_.y.data && job_.dtype != UNPOOL_FLOAT32) {  // the statistics are those of y as stored
      char* rounded = rounded_.room_for(size_t(total) * item_);
      narrow(job_.dtype, values, total, rounded);
      widen(job_.dtype, rounded, total, buffer);
    }
    if (values != buffer && LaneSums::kSlots % group_.lanes)
      values = std::copy_n(values, total, buffer) - total;
    sums->add(values, total);
  }

  // The offset in x that one axis contributes, for a position after resampling.
  int64_t resampled_offset(int axis, int at) const {
    const int64_t step = job_.x.view.step[axis];
    if (job_.resample == kNearest) return job_.nearest[axis].source(at) * step;
    if (job_.resample != kDepthToSpace) return at * step;
    int64_t phase_step = job_.phase_step;
    for (int later = axis + 1; later < 3; ++later) phase_step *= job_.block[later];
    at += job_.crop[axis];
    return at / job_.block[axis] * step + at % job_.block[axis] * phase_step;
  }

  void plan() {
    const int lanes = group_.lanes;
    const Key key{group_.part, lanes, residual_lanes_, positions_.begin};
    if (std::exchange(planned_, key) == key) return;
    const Border& border = job_.border[2];
    auto in_row = [&](const View& view) {
      return [&, step = int64_t{view.step[2]}](int o) { return border.source(o) * step; };
    };
    const bool inside = border.is_inside(positions_.begin) && border.is_inside(positions_.end - 1);
    if (group_.part == &job_.x && job_.resample == kLinear)
      linear_.plan(job_, positions_, lanes);
    else if (group_.part == &job_.x)
      source_runs_.plan(positions_, lanes, lanes, inside && job_.resample == kKeep,
                        [&](int o) { return resampled_offset(2, border.source(o)); });
    else if (group_.part)
      source_runs_.plan(positions_, lanes, lanes, inside, in_row(group_.part->view));
    if (residual_lanes_ > 0)
      residual_runs_.plan(positions_, lanes, residual_lanes_, inside, in_row(job_.residual));
    if (job_.intermediate.data)
      intermediate_runs_.plan(positions_, lanes, lanes, inside, [&](int o) {
        return border.is_inside(o) ? in_row(job_.intermediate)(o) : -1;
      });
    if (job_.y.data)
      y_runs_.plan(positions_, lanes, lanes, true,
                   [&](int o) { return int64_t{o} * job_.y.step[2]; });
  }

  // The rows' place in a tensor if they are one stretch of floats there, and else null.
  template <class Offset>
  float* in_place(const View& view, const RowRuns& plan, Offset offset) const {
    if (job_.dtype != UNPOOL_FLOAT32 || !plan.is_one_run(count_) || !has_adjacent_lanes(view))
      return nullptr;
    const int64_t first = offset(rows_[0]);
    for (size_t r = 1; r < rows_.size(); ++r)
      if (offset(rows_[r]) != first + int64_t(r) * count_) return nullptr;
    return static_cast<float*>(view.data) + first + plan.runs[0].offset;
  }

  bool has_adjacent_lanes(const View& view) const {
    return group_.lanes == 1 || view.lane_step() == 1;
  }

  // Returns the rows: in the tensor itself, or else in `room`.
  template <class Offset>
  const float* read(const View& view, const RowRuns& plan, float* room, Offset offset) const {
    if (const float* rows = in_place(view, plan, offset)) return rows;
    int64_t previous = -1;
    for (size_t r = 0; r < rows_.size(); ++r) {
      const int64_t start = offset(rows_[r]);
      float* to = room + r * count_;
      if (std::exchange(previous, start) == start && count_ >= kLanes<float>) {
        copy_floats(to - count_, count_, to);
      } else if (job_.dtype == UNPOOL_FLOAT32) {
        const float* from = static_cast<const float*>(view.data) + start;
        for (const auto& run : plan.runs) copy_floats(from + run.offset, run.length, to + run.at);
        for (const auto& run : plan.singles) to[run.at] = from[run.offset];
      } else {
        const char* from = static_cast<const char*>(view.data) + start * item_;
        for (const auto* runs : {&plan.runs, &plan.singles})
          for (const auto& run : *runs)
            widen(job_.dtype, from + run.offset * item_, run.length, to + run.at);
      }
    }
    return room;
  }

  void write(const View& view, const Axes<int>& at, const RowRuns& plan, const float* from) const {
    char* to = static_cast<char*>(view.data) +
               (view.start(sample_, group_.output_channel) + view.offset(at)) * item_;
    if (has_adjacent_lanes(view)) {
      for (const auto* runs : {&plan.runs, &plan.singles})
        for (const auto& run : *runs)
          narrow(job_.dtype, from + run.at, run.length, to + run.offset * item_);
      return;
    }
    for (int o = positions_.begin; o < positions_.end; ++o)  // y, from channels last to first
      for (int lane = 0; lane < group_.lanes; ++lane)
        narrow(job_.dtype, from++, 1, to + (o + lane * view.lane_step()) * item_);
  }

  // Each element takes the value of the last window whose code names it, if there is one.
  void unpool(Axes<int> at, int first, float* values) {
    const View& view = job_.x.view;
    const Windows& windows = job_.windows;
    for (int o = positions_.begin; o < positions_.end; ++o, first += group_.lanes) {
      at[2] = job_.border[2].source(o);
      Axes<Span> spans;
      for (int axis = 0; axis < 3; ++axis)
        spans[axis] = windows[axis].meeting({at[axis], at[axis] + 1});
      Axes<int> j;
      for (j[0] = spans[0].begin; j[0] < spans[0].end; ++j[0])
        for (j[1] = spans[1].begin; j[1] < spans[1].end; ++j[1])
          for (j[2] = spans[2].begin; j[2] < spans[2].end; ++j[2]) {
            int code = 0;
            for (int axis = 0; axis < 3; ++axis)
              code = code * windows[axis].kernel + at[axis] - windows[axis].origin(j[axis]);
            const int64_t start = view.start(sample_, group_.channel) + view.offset(j);
            for (int lane = 0; lane < group_.lanes; ++lane) {
              if (job_.codes[start + lane] != code) continue;
              widen(job_.dtype, static_cast<const char*>(view.data) + (start + lane) * item_, 1,
                    values + first + lane);
              chosen_[first + lane] = true;
            }
          }
    }
  }

  using Key = std::tuple<const Part*, int, int, int>;
  const FusedJob& job_;
  const int item_;
  // What is being worked on. A row of the tile has `count_` elements.
  int sample_, count_, residual_lanes_;
  ChannelGroup group_;
  Span positions_;
  bool has_pre_, has_post_;
  std::vector<Row> rows_;

  Key planned_{};
  RowRuns source_runs_, residual_runs_, intermediate_runs_, y_runs_;
  RowStage pre_, post_;
  LinearRow linear_;
  Scratch<float> values_, residual_;
  Scratch<char> rounded_;
  std::vector<char> chosen_;
};

// `moments` is [sample, channel, piece].
inline void write_norm(const FusedJob& job, const std::vector<Moments>& moments, int pieces) {
  const int channels = job.channels(), per_group = channels / job.norm.groups;
  const Moments* next = moments.data();
  for (int sample = 0; sample < job.samples; ++sample) {
    for (int first = 0; first < channels; first += per_group) {
      Moments total;
      for (int64_t i = 0; i < int64_t{per_group} * pieces; ++i) total.merge(*next++);
      if (const float mean = float(total.mean); job.norm.kind == Norm::kMeans) {
        const size_t at = (size_t(sample) * channels + first) * element_size(job.dtype);
        narrow(job.dtype, &mean, 1, static_cast<char*>(job.norm.result) + at);
        continue;
      }
      for (int c = first; c < first + per_group; ++c)
        job.norm.write(sample, c, channels, total.mean, total.squares / total.count);
    }
  }
}

inline void run_fused_pass(const FusedJob& job, const Device& device) {
  constexpr int kPieceElements = 1 << 16;
  const std::vector<ChannelGroup> groups = channel_groups(job);
  const Axes<int> out = job.output_size();
  const int lanes = std::min(std::min(job.x.view.block, 128), job.output_channels);
  const int tiles = ceil_div(out[2], kTileElements / lanes), width = ceil_div(out[2], tiles);
  const int rows = out[0] * out[1], piece_rows = std::max(kPieceElements / (width * lanes), 1);
  // The pieces do not depend on the number of threads, and so neither do the sums.
  const int piece_width = width * std::max(piece_rows / rows, 1);
  const int bands = ceil_div(rows, piece_rows), pieces = ceil_div(out[2], piece_width) * bands;
  const int64_t tasks = int64_t{job.samples} * groups.size() * pieces;
  std::vector<Moments> moments(job.norm.result ? size_t(job.samples) * job.channels() * pieces : 0);

  const int shares = int(std::min<int64_t>(tasks, 1 << 16));
  const size_t bytes = size_t(job.samples) * job.output_channels * volume(out) * 2 * sizeof(float);
  parallel_ranges(device, shares, bytes, [&](int begin, int end) {
    FusedTask task(job);
    LaneSums sums;
    for (int64_t i = tasks * begin / shares; i < tasks * end / shares; ++i) {
      const int piece = int(i % pieces), sample = int(i / pieces / groups.size());
      const ChannelGroup& group = groups[i / pieces % groups.size()];
      const int first = piece / bands * piece_width, row = piece % bands * piece_rows;
      const Span band{row, row + std::min(piece_rows, rows - row)};
      sums.start(group.lanes);
      for (int o = first, end = o + std::min(piece_width, out[2] - o); o < end; o += width)
        task.run(sample, group, {o, o + std::min(width, end - o)}, band,
                 moments.empty() ? nullptr : &sums);
      for (int lane = 0; lane < group.lanes && !moments.empty(); ++lane)
        moments[(size_t(sample) * job.channels() + group.output_channel + lane) * pieces + piece] =
            sums.moments(lane);
    }
  });
  if (!moments.empty()) write_norm(job, moments, pieces);
}

}  // namespace
}  // namespace unpool::cpu
