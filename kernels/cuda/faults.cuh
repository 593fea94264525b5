// What a kernel does about a bad index.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

class Fault {
 public:
  // An entry for each failed job whose output has yet to be overwritten. A GPU runs at most 128
  // kernels at once.
  static constexpr int kEntries = 256;

  Fault(const Job& job, const Device& device);

  __device__ void raise() const {
    if (slot_) *slot_ = code_;
    if (!failed_outputs_) return;
#pragma unroll 1
    for (int i = 0; i < kEntries; ++i) {
      auto held = *static_cast<volatile unsigned long long*>(failed_outputs_ + i);
      if (held == 0) held = atomicCAS(failed_outputs_ + i, 0, output_);
      if (held == 0 || held == output_) break;
    }
  }

  // Call this after a job's last kernel. If no watch will report the fault, it adds a kernel that
  // makes a failed job's whole output NaN, or zero for an integer type.
  void invalidate_output(const Job& job, const Device& device) const;

 private:
  int* slot_;
  int code_;
  unsigned long long* failed_outputs_ = nullptr;  // null if the output is to be left as it is
  unsigned long long output_;                     // its address identifies the job
};

}  // namespace unpool::cuda
