#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

#include "cuda/common.cuh"
#include "cuda/runtime.h"

namespace unpool::cuda {
namespace {

// Words of pinned host memory, lent to threads. They are never freed: a kernel may outlive the
// thread that launched it.
class Slots {
 public:
  int* borrow() {
    std::lock_guard lock(mutex_);
    if (free_.empty()) add_page();
    int* slot = free_.front();  // the one returned longest ago
    free_.pop_front();
    *slot = 0;
    return slot;
  }

  void give_back(int* slot) {
    std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }

  int take_any() {
    std::lock_guard lock(mutex_);
    int code = 0;
    for (int* page : pages_)
      for (int i = 0; i < kPerPage; ++i) code = std::max(code, take(page + i));
    return code;
  }

  static int take(int* slot) {
    return __atomic_load_n(slot, __ATOMIC_RELAXED) ? __atomic_exchange_n(slot, 0, __ATOMIC_RELAXED)
                                                   : 0;
  }

 private:
  static constexpr int kPerPage = 1024;

  void add_page() {
    // The first run may come while a stream is being captured, which would forbid allocating.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    int* page;
    cudaError_t status =
        cudaHostAlloc(&page, kPerPage * sizeof(int), cudaHostAllocPortable | cudaHostAllocMapped);
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    check(status);
    std::fill_n(page, kPerPage, 0);
    pages_.push_back(page);
    for (int i = 0; i < kPerPage; ++i) free_.push_back(page + i);
  }

  std::mutex mutex_;
  std::vector<int*> pages_;
  std::deque<int*> free_;
};

Slots& slots() {
  static Slots& all = *new Slots;
  return all;
}

thread_local struct Loan {
  int* slot = nullptr;
  ~Loan() {
    if (slot) slots().give_back(slot);
  }
} loan;

}  // namespace

int* fault_slot() { return loan.slot ? loan.slot : loan.slot = slots().borrow(); }

int take_fault(bool any_thread) {
  if (any_thread) return slots().take_any();
  return loan.slot ? Slots::take(loan.slot) : 0;
}

const char* device_name() {
  thread_local cudaDeviceProp properties;
  int device;
  bool found = cudaGetDevice(&device) == cudaSuccess &&
               cudaGetDeviceProperties(&properties, device) == cudaSuccess;
  return found ? properties.name : nullptr;
}

void zero(void* data, size_t bytes, void* stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

void synchronize(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  if (status == cudaStreamCaptureStatusNone)
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

}  // namespace unpool::cuda
