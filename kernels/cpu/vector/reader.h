// Stretches of x with the job's stage applied, which may be read for two vectors past their end.
// They are x itself where nothing has to be done, and else a copy in the caller's scratch.
#pragma once

#include "cpu/vector/stage.h"

namespace unpool::cpu {
namespace {

class Reader {
 public:
  explicit Reader(const Job& job)
      : job_(job),
        x_(static_cast<const char*>(job.x)),
        item_(element_size(job.dtype)),
        slice_(volume(job.in) * job.inner),
        direct_end_(job.stage.is_active() ? 0 : job.x_count() - 2 * kVectorBytes / item_) {}

  // `count` elements of one outer slice, from a position's first channel on.
  const char* stored(int outer, int first, int count, Scratch<char>& scratch) {
    int at = outer * slice_ + first;
    const char* from = x_ + size_t(at) * item_;
    return at + count <= direct_end_ ? from : copy(outer, from, count, scratch);
  }

  template <class Wide>
  const Wide* widened(int outer, int first, int count, Scratch<char>& scratch) {
    int at = outer * slice_ + first;
    if (item_ == sizeof(Wide) && at + count <= direct_end_)
      return reinterpret_cast<const Wide*>(x_) + at;
    return wide_copy<Wide>(outer, first, count, scratch);
  }

 private:
  template <class Wide>
  __attribute__((noinline)) const Wide* wide_copy(int outer, int first, int count,
                                                  Scratch<char>& scratch) {
    if (item_ == sizeof(Wide))
      return reinterpret_cast<const Wide*>(stored(outer, first, count, scratch));
    auto* wide = reinterpret_cast<Wide*>(scratch.room_for(count * sizeof(Wide)));
    widen(job_.dtype, stored(outer, first, count, narrow_), count, wide);
    return wide;
  }

  __attribute__((noinline)) char* copy(int outer, const char* from, int count,
                                       Scratch<char>& scratch) {
    char* to = scratch.room_for(size_t(count) * item_);
    if (!job_.stage.is_active()) {
      std::memcpy(to, from, size_t(count) * item_);
      return to;
    }
    const int planes = std::max(job_.planes_per_sample, 1);
    const int sample = job_.stage.sample_step ? outer / planes : 0;
    stage_.prepare(job_.stage, job_.dtype, sample, outer % planes, job_.inner);
    float* values = wide_.room_for(count);
    widen(job_.dtype, from, count, values);
    stage_.apply(values, nullptr, values, count);
    narrow(job_.dtype, values, count, to);
    return to;
  }

  const Job& job_;
  const char* x_;
  int item_, slice_, direct_end_;
  Scratch<char> narrow_;
  Scratch<float> wide_;
  RowStage stage_;
};

}  // namespace
}  // namespace unpool::cpu
