#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <mutex>
#include <vector>

#include "cuda/faults.cuh"
#include "cuda/faults.h"
#include "cuda/runtime.h"

namespace unpool::cuda {
namespace {

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

int take(int* slot) {
  return __atomic_load_n(slot, __ATOMIC_RELAXED) ? __atomic_exchange_n(slot, 0, __ATOMIC_RELAXED)
                                                 : 0;
}

// Slots are never freed, since a kernel or a graph may outlive their user. The memory is our own:
// what CUDA allocates goes away with its context, or with a reset of the device.
class SlotPool {
 public:
  int* borrow() {
    std::lock_guard lock(mutex_);
    if (free_.empty()) add_page();
    int* slot = free_.front();  // the one returned longest ago
    free_.pop_front();
    take(slot);
    return slot;
  }

  void give_back(int* slot) {
    std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }

  int take_any() {
    std::lock_guard lock(mutex_);
    int code = 0;
    for (int* slot : all_) code = std::max(code, take(slot));
    return code;
  }

 private:
  void add_page() {
    void* page =
        mmap(nullptr, page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(page != MAP_FAILED, "out of memory");
    for (size_t i = 0; i < page_bytes() / sizeof(int); ++i)
      free_.push_back(all_.emplace_back(static_cast<int*>(page) + i));
  }

  std::mutex mutex_;
  std::vector<int*> all_;
  std::deque<int*> free_;
};

SlotPool& thread_slots = *new SlotPool;
SlotPool& watch_slots = *new SlotPool;

thread_local struct ThreadState {
  int* slot = nullptr;
  unpool_watch* watch = nullptr;
  ~ThreadState() {
    if (slot) thread_slots.give_back(slot);
  }
} this_thread;

// The first run may come while a stream is being captured, which forbids some calls.
template <class Call>
cudaError_t despite_capture(Call call) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  const cudaError_t status = call();
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  return status;
}

// A page's registration ends with the context that made it, so every run checks for it.
int* device_address(int* slot) {
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, slot));
  if (attributes.type == cudaMemoryTypeHost && attributes.devicePointer)
    return static_cast<int*>(attributes.devicePointer);

  static std::mutex& mutex = *new std::mutex;
  std::lock_guard lock(mutex);
  auto* page = reinterpret_cast<void*>(uintptr_t(slot) / page_bytes() * page_bytes());
  const cudaError_t status = despite_capture([&] {
    return cudaHostRegister(page, page_bytes(), cudaHostRegisterPortable | cudaHostRegisterMapped);
  });
  if (status != cudaErrorHostMemoryAlreadyRegistered) check(status);
  check(cudaHostGetDevicePointer(&slot, slot, 0));
  return slot;
}

// A graph that somebody else captures around a watch is replayed outside it.
bool is_watched(void* stream) {
  return this_thread.watch && (this_thread.watch->replays_graphs || !is_capturing(stream));
}

// A variable of the module, as a job may have no workspace and a run must not allocate.
__device__ unsigned long long failed_outputs[Fault::kEntries];

struct InvalidateParams {
  uint8_t* y;
  size_t bytes;
  unsigned fill;  // its four bytes are equal
};

// One block, so that it can clear the job's entries. The speed of a failed run matters little.
__global__ __launch_bounds__(Fault::kEntries) void invalidate_kernel(const InvalidateParams p) {
  const bool failed = failed_outputs[threadIdx.x] == uintptr_t(p.y);
  if (!__syncthreads_or(failed)) return;
  if (failed) failed_outputs[threadIdx.x] = 0;
  const size_t vectors = is_aligned(p.y) ? p.bytes / sizeof(uint4) : 0;
  for (size_t i = threadIdx.x; i < vectors; i += blockDim.x)
    reinterpret_cast<uint4*>(p.y)[i] = {p.fill, p.fill, p.fill, p.fill};
  for (size_t i = vectors * sizeof(uint4) + threadIdx.x; i < p.bytes; i += blockDim.x)
    p.y[i] = uint8_t(p.fill);
}

}  // namespace

unpool_watch* create_watch(bool replays_graphs) {
  return new unpool_watch{watch_slots.borrow(), replays_graphs};
}

void destroy_watch(unpool_watch* watch) {
  if (this_thread.watch == watch) this_thread.watch = nullptr;
  watch_slots.give_back(watch->slot);
  delete watch;
}

void use_watch(unpool_watch* watch) {
  if (watch) take(watch->slot);
  this_thread.watch = watch;
}

int* fault_slot(void* stream) {
  if (is_watched(stream)) return device_address(this_thread.watch->slot);
  if (!this_thread.slot) this_thread.slot = thread_slots.borrow();
  return device_address(this_thread.slot);
}

int take_fault(bool any_thread) {
  int* slot = this_thread.watch ? this_thread.watch->slot : this_thread.slot;
  const int code = slot ? take(slot) : 0;
  return any_thread ? std::max(code, thread_slots.take_any()) : code;
}

Fault::Fault(const Job& job, const Device& device)
    : slot_(device.fault), code_(device.fault_code), output_(uintptr_t(job.y)) {
  if (!slot_ || is_watched(device.stream)) return;
  check(despite_capture([&] {
    return cudaGetSymbolAddress(reinterpret_cast<void**>(&failed_outputs_), failed_outputs);
  }));
}

void Fault::invalidate_output(const Job& job, const Device& device) const {
  if (!failed_outputs_) return;
  // All bits set is a NaN in every float type.
  const bool is_float = job.dtype == UNPOOL_FLOAT32 || job.dtype == UNPOOL_FLOAT16 ||
                        job.dtype == UNPOOL_BFLOAT16 || job.dtype == UNPOOL_FLOAT64;
  const InvalidateParams p{static_cast<uint8_t*>(job.y),
                           size_t(job.y_count()) * element_size(job.dtype), is_float ? ~0u : 0u};
  launch(invalidate_kernel, p, device, 1, kEntries);
}

}  // namespace unpool::cuda
