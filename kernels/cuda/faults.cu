#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/faults.cuh"
#include "cuda/faults.h"
#include "cuda/runtime.h"

namespace unpool::cuda {
namespace {

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

// What tells one CUDA context from the others that are alive. A later one may get the same key.
using ContextKey = const void*;

// Returns a word of a page that only this context will register. The memory is our own and is never
// freed: what CUDA allocates goes away with its context, or with a reset of the device.
int* new_word(ContextKey context) {
  static auto& mutex = *new std::mutex;
  static auto& next_words = *new std::map<ContextKey, int*>;
  std::lock_guard lock(mutex);
  int*& next = next_words[context];
  if (uintptr_t(next) % page_bytes() == 0) {  // There is no page yet, or it is full.
    void* page =
        mmap(nullptr, page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(page != MAP_FAILED, "out of memory");
    next = static_cast<int*>(page);
  }
  return next++;
}

}  // namespace

// A page's registration ends with the context that made it. So a slot has a word for each context,
// and a captured graph never refers to a page that another context could take away.
class Slot {
 public:
  int* word(ContextKey context) {
    std::lock_guard lock(mutex_);
    auto found = words_.find(context);
    if (found == words_.end()) found = words_.emplace(context, new_word(context)).first;
    return found->second;
  }

  // Gives and clears the code.
  int take() {
    std::lock_guard lock(mutex_);
    int code = 0;
    for (const auto& [context, word] : words_) {
      if (__atomic_load_n(word, __ATOMIC_RELAXED))
        code = std::max(code, __atomic_exchange_n(word, 0, __ATOMIC_RELAXED));
    }
    return code;
  }

 private:
  std::mutex mutex_;
  std::map<ContextKey, int*> words_;
};

namespace {

// Slots are never freed, since a kernel or a graph may outlive their user.
class SlotPool {
 public:
  Slot* borrow() {
    std::lock_guard lock(mutex_);
    if (free_.empty()) {
      for (int i = 0; i < kBatch; ++i) free_.push_back(&all_.emplace_back());
    }
    Slot* slot = free_.front();  // the one returned longest ago
    free_.pop_front();
    slot->take();
    return slot;
  }

  void give_back(Slot* slot) {
    std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }

  int take_any() {
    std::lock_guard lock(mutex_);
    int code = 0;
    for (Slot& slot : all_) code = std::max(code, slot.take());
    return code;
  }

 private:
  // Many are made at once, so that a slot's next user comes long after its last kernel.
  static constexpr int kBatch = 1024;

  std::mutex mutex_;
  std::deque<Slot> all_;
  std::deque<Slot*> free_;
};

SlotPool& thread_slots = *new SlotPool;
SlotPool& watch_slots = *new SlotPool;

thread_local struct ThreadState {
  Slot* slot = nullptr;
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

// A variable of the module, as a job may have no workspace and a run must not allocate.
__device__ unsigned long long failed_outputs[Fault::kEntries];

// Each context has a copy of its own, so this address also serves as the context's key.
unsigned long long* failed_outputs_address() {
  void* address = nullptr;
  check(despite_capture([&] { return cudaGetSymbolAddress(&address, failed_outputs); }));
  return static_cast<unsigned long long*>(address);
}

// The page may be new, or an earlier context with this key may have registered it. So every run
// checks that it is registered.
int* device_address(Slot& slot) {
  int* word = slot.word(failed_outputs_address());
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, word));
  if (attributes.type == cudaMemoryTypeHost && attributes.devicePointer)
    return static_cast<int*>(attributes.devicePointer);

  static std::mutex& mutex = *new std::mutex;
  std::lock_guard lock(mutex);
  auto* page = reinterpret_cast<void*>(uintptr_t(word) / page_bytes() * page_bytes());
  const cudaError_t status = despite_capture([&] {
    return cudaHostRegister(page, page_bytes(), cudaHostRegisterPortable | cudaHostRegisterMapped);
  });
  if (status != cudaErrorHostMemoryAlreadyRegistered) check(status);
  check(cudaHostGetDevicePointer(&word, word, 0));
  return word;
}

// A graph that somebody else captures around a watch is replayed outside it.
bool is_watched(void* stream) {
  return this_thread.watch && (this_thread.watch->replays_graphs || !is_capturing(stream));
}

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
  if (watch) watch->slot->take();
  this_thread.watch = watch;
}

int* fault_slot(void* stream) {
  if (is_watched(stream)) return device_address(*this_thread.watch->slot);
  if (!this_thread.slot) this_thread.slot = thread_slots.borrow();
  return device_address(*this_thread.slot);
}

int take_fault(bool any_thread) {
  Slot* slot = this_thread.watch ? this_thread.watch->slot : this_thread.slot;
  const int code = slot ? slot->take() : 0;
  return any_thread ? std::max(code, thread_slots.take_any()) : code;
}

Fault::Fault(const Job& job, const Device& device)
    : slot_(device.fault), code_(device.fault_code), output_(uintptr_t(job.y)) {
  if (slot_ && !is_watched(device.stream)) failed_outputs_ = failed_outputs_address();
}

void Fault::invalidate_output(const Job& job, const Device& device) const {
  if (!failed_outputs_) return;
  // All bits set is a NaN in every float type.
  const bool is_float = job.dtype == UNPOOL_FLOAT32 || job.dtype == UNPOOL_FLOAT16 ||
                        job.dtype == UNPOOL_BFLOAT16 || job.dtype == UNPOOL_FLOAT64;
  const InvalidateParams p{
      static_cast<uint8_t*>(job.y),
      size_t(job.outer) * volume(job.out) * job.inner * element_size(job.dtype),
      is_float ? ~0u : 0u};
  launch(invalidate_kernel, p, device, 1, kEntries);
}

}  // namespace unpool::cuda
