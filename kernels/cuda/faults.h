// How the host learns that a kernel met a bad index: the kernel stores a code in a "slot" in
// host memory. Each thread has a slot, and so has each watch (see unpool.h).
#pragma once

namespace unpool::cuda {
class Slot;
}

struct unpool_watch {
  unpool::cuda::Slot* slot;
  bool replays_graphs;
};

namespace unpool::cuda {

unpool_watch* create_watch(bool replays_graphs);
void destroy_watch(unpool_watch* watch);
// Until the next call, this thread's runs report to `watch`, or with null to the thread's slot.
void use_watch(unpool_watch* watch);

// The device address of the slot to which a run on this stream reports.
int* fault_slot(void* stream);
// Gives and clears the code in the slot in use, or with `any_thread` in all threads' slots too.
int take_fault(bool any_thread);

}  // namespace unpool::cuda
