// The fused pass (see core/fused_job.h). A task takes a few channels that lie side by side, and
// works through a tile of each of some rows in a buffer of floats.
#pragma once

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
  for (const Part* part : {&job.x, &job.skip}) add(part, part->first, part->channels);
  add(nullptr, job.channels(), job.output_channels - job.channels());
  return groups;
}

// The count, mean and summed squared deviations of some values.
struct Moments {
  double count = 0, mean = 0, squares = 0;

  void merge(const Moments& other) {
    const double total = count + other.count, step = other.mean - mean;
    mean += step * (other.count / total);
    squares += other.squares + step * step * (count * other.count / total);
    count = total;
  }
};

// Sums the values of each lane, less the lane's first, so that a large mean does not cancel.
class LaneSums {
 public:
  void add(const float* values, int count, int lanes) {
    if (pivots_.empty()) {
      const int width = lanes * ceil_div(32, lanes);
      for (int i = 0; i < width; ++i) pivots_.push_back(values[i % lanes]);
      sums_.assign(width, 0), squares_.assign(width, 0);
    }
    const double* __restrict pivots = pivots_.data();
    double* __restrict sums = sums_.data(), * __restrict squares = squares_.data();
    for (int first = 0, width = int(pivots_.size()); first < count; first += width) {
      for (int i = 0, end = std::min(width, count - first); i < end; ++i) {
        const double deviation = values[first + i] - pivots[i];
        sums[i] += deviation, squares[i] += deviation * deviation;
      }
    }
    count_ += count / lanes;
  }

  Moments moments(int lane, int lanes) const {
    double sum = 0, squares = 0;
    for (size_t i = lane; i < sums_.size(); i += lanes) sum += sums_[i], squares += squares_[i];
    return {count_, pivots_[lane] + sum / count_, squares - sum * sum / count_};
  }

 private:
  std::vector<double> pivots_, sums_, squares_;
  double count_ = 0;
};

// Where the positions of a tile lie in a row of a tensor, as runs of neighbouring elements.
struct RowRuns {
  struct Run {
    int64_t offset;
    int at, length;
  };
  std::vector<Run> runs;

  // `offset(o)` is negative for a position that is left out.
  template <class Offset>
  void plan(Span positions, int lanes, Offset offset) {
    runs.clear();
    for (int o = positions.begin, at = 0; o < positions.end; ++o, at += lanes) {
      const int64_t next = offset(o);
      if (next < 0) continue;
      if (!runs.empty() && runs.back().offset + runs.back().length == next &&
          runs.back().at + runs.back().length == at) {
        runs.back().length += lanes;
      } else {
        runs.push_back({next, at, lanes});
      }
    }
  }
};

class FusedTask {
 public:
  explicit FusedTask(const FusedJob& job) : job_(job), item_(element_size(job.dtype)) {}

  // `sums` is null unless the job has a norm.
  void run(int sample, const ChannelGroup& group, Span positions, Span rows, LaneSums* sums) {
    const int lanes = group.lanes, count = (positions.end - positions.begin) * lanes;
    const bool moves = group.part == &job_.x;
    plan(group, positions);
    float *values = values_.room_for(count), *residual = nullptr;
    const int residual_lanes = std::min(lanes, job_.residual.channels - group.output_channel);
    if (job_.residual.data && residual_lanes > 0) residual = residual_.room_for(count);
    const bool pre =
        group.part && (group.part->stage.is_active() || (residual && !job_.residual_is_post));
    const bool post = group.part && (job_.post.is_active() || (residual && job_.residual_is_post));
    if (pre) pre_.prepare(group.part->stage, job_.dtype, sample, group.channel, lanes, count);
    if (post) post_.prepare(job_.post, job_.dtype, sample, group.output_channel, lanes, count);

    for (int row = rows.begin; row < rows.end; ++row) {
      const Axes<int> out{{row / job_.border[1].out, row % job_.border[1].out, 0}};
      const Axes<int> at{{job_.border[0].source(out[0]), job_.border[1].source(out[1]), 0}};
      if (!group.part) {
        std::fill_n(values, count, 0.0f);
      } else if (moves && job_.resample == kUnpool) {
        unpool(sample, group, at, positions, values);
      } else {
        const View& view = group.part->view;
        const int64_t start =
            moves ? resampled_offset(0, at[0]) + resampled_offset(1, at[1]) : view.offset(at);
        read(view, view.start(sample, group.channel) + start, source_runs_, values);
      }
      if (residual) {
        if (residual_lanes < lanes) std::fill_n(residual, count, 0.0f);
        const View& view = job_.residual;
        read(view, view.start(sample, group.output_channel) + view.offset(at), residual_runs_,
             residual);
      }
      if (pre) pre_.apply(values, job_.residual_is_post ? nullptr : residual, count);
      if (moves && job_.resample == kUnpool)
        for (int i = 0; i < count; ++i) values[i] = chosen_[i] ? values[i] : 0.0f;
      if (job_.intermediate.data && job_.border[0].is_inside(out[0]) &&
          job_.border[1].is_inside(out[1]))
        write(job_.intermediate, sample, group, at, intermediate_runs_, values);
      if (post) post_.apply(values, job_.residual_is_post ? residual : nullptr, count);
      if (job_.y.data) write(job_.y, sample, group, out, y_runs_, values);
      if (!sums) continue;
      if (job_.y.data && job_.dtype != UNPOOL_FLOAT32) {  // the statistics are those of y as stored
        char* rounded = rounded_.room_for(size_t(count) * item_);
        narrow(job_.dtype, values, count, rounded);
        widen(job_.dtype, rounded, count, values);
      }
      sums->add(values, count, lanes);
    }
  }

 private:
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

  void plan(const ChannelGroup& group, Span positions) {
    const int lanes = group.lanes;
    const int residual_lanes = std::clamp(job_.residual.channels - group.output_channel, 0, lanes);
    const Key key{group.part, lanes, residual_lanes, positions.begin};
    if (std::exchange(planned_, key) == key) return;
    const Border& border = job_.border[2];
    auto in_row = [&](const View& view) {
      return [&, step = int64_t{view.step[2]}](int o) { return border.source(o) * step; };
    };
    if (group.part == &job_.x)
      source_runs_.plan(positions, lanes,
                        [&](int o) { return resampled_offset(2, border.source(o)); });
    else if (group.part)
      source_runs_.plan(positions, lanes, in_row(group.part->view));
    if (job_.residual.data) {
      residual_runs_.plan(positions, lanes, in_row(job_.residual));
      if (residual_lanes < lanes) {
        residual_runs_.runs.clear();
        for (int o = positions.begin; o < positions.end; ++o)
          residual_runs_.runs.push_back(
              {in_row(job_.residual)(o), (o - positions.begin) * lanes, residual_lanes});
      }
    }
    if (job_.intermediate.data)
      intermediate_runs_.plan(positions, lanes, [&](int o) {
        return border.is_inside(o) ? in_row(job_.intermediate)(o) : -1;
      });
    if (job_.y.data)
      y_runs_.plan(positions, lanes, [&](int o) { return int64_t{o} * job_.y.step[2]; });
  }

  void read(const View& view, int64_t start, const RowRuns& plan, float* to) const {
    const char* from = static_cast<const char*>(view.data) + start * item_;
    for (const auto& run : plan.runs) {
      if (job_.dtype == UNPOOL_FLOAT32 && run.length == 1)
        to[run.at] = reinterpret_cast<const float*>(from)[run.offset];
      else
        widen(job_.dtype, from + run.offset * item_, run.length, to + run.at);
    }
  }

  void write(const View& view, int sample, const ChannelGroup& group, const Axes<int>& at,
             const RowRuns& plan, const float* from) const {
    char* to = static_cast<char*>(view.data) +
               (view.start(sample, group.output_channel) + view.offset(at)) * item_;
    for (const auto& run : plan.runs) {
      if (group.lanes == 1 || view.lane_step() == 1) {
        narrow(job_.dtype, from + run.at, run.length, to + run.offset * item_);
        continue;
      }
      for (int lane = 0; lane < group.lanes; ++lane)  // from channels last to channels first
        narrow(job_.dtype, from + run.at + lane, 1,
               to + (run.offset + lane * view.lane_step()) * item_);
    }
  }

  // Each element takes the value of the last window whose code names it, if there is one.
  void unpool(int sample, const ChannelGroup& group, Axes<int> at, Span positions, float* values) {
    const View& view = job_.x.view;
    const Windows& windows = job_.windows;
    chosen_.assign(size_t(positions.end - positions.begin) * group.lanes, false);
    for (int o = positions.begin, first = 0; o < positions.end; ++o, first += group.lanes) {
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
            const int64_t start = view.start(sample, group.channel) + view.offset(j);
            for (int lane = 0; lane < group.lanes; ++lane) {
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
  Key planned_{};
  RowRuns source_runs_, residual_runs_, intermediate_runs_, y_runs_;
  RowStage pre_, post_;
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
      for (int c = first; c < first + per_group; ++c)
        job.norm.write(sample, c, channels, total.mean, total.squares / total.count);
    }
  }
}

inline void run_fused_pass(const FusedJob& job, const Device& device) {
  constexpr int kTileElements = 2048, kPieceElements = 1 << 16;
  const std::vector<ChannelGroup> groups = channel_groups(job);
  const Axes<int> out = job.output_size();
  const int lanes = std::min(std::min(job.x.view.block, 128), job.output_channels);
  const int tiles = ceil_div(out[2], kTileElements / lanes), width = ceil_div(out[2], tiles);
  const int rows = out[0] * out[1], piece_rows = std::max(kPieceElements / (width * lanes), 1);
  // The pieces do not depend on the number of threads, and so neither do the sums.
  const int bands = ceil_div(rows, piece_rows), pieces = ceil_div(out[2], width) * bands;
  const int64_t tasks = int64_t{job.samples} * groups.size() * pieces;
  std::vector<Moments> moments(job.norm.coefficients ? size_t(job.samples) * job.channels() * pieces
                                                     : 0);

  const int shares = int(std::min<int64_t>(tasks, 1 << 16));
  const size_t bytes = size_t(job.samples) * job.output_channels * volume(out) * 2 * sizeof(float);
  parallel_ranges(device, shares, bytes, [&](int begin, int end) {
    FusedTask task(job);
    for (int64_t i = tasks * begin / shares; i < tasks * end / shares; ++i) {
      const int piece = int(i % pieces), sample = int(i / pieces / groups.size());
      const ChannelGroup& group = groups[i / pieces % groups.size()];
      const int first = piece / bands * width, row = piece % bands * piece_rows;
      LaneSums sums;
      task.run(sample, group, {first, first + std::min(width, out[2] - first)},
               {row, row + std::min(piece_rows, rows - row)}, moments.empty() ? nullptr : &sums);
      for (int lane = 0; lane < group.lanes && !moments.empty(); ++lane)
        moments[(size_t(sample) * job.channels() + group.output_channel + lane) * pieces + piece] =
            sums.moments(lane, group.lanes);
    }
  });
  if (!moments.empty()) write_norm(job, moments, pieces);
}

}  // namespace
}  // namespace unpool::cpu
