#include "cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace unpool::cpu {
namespace {

constexpr size_t kLeastSharedBytes = 64 << 10, kBytesPerNewThread = 2 << 20, kMaxTasks = 64;

struct Tasks {
  const std::function<void(int, int)>& body;
  size_t items, count;
  std::mutex mutex;
  std::exception_ptr error;
  size_t failed = kMaxTasks;  // the lowest failing task is reported, whatever the timing

  static void run(void* argument, size_t task) noexcept {
    Tasks& self = *static_cast<Tasks*>(argument);
    try {
      self.body(int(self.items * task / self.count), int(self.items * (task + 1) / self.count));
    } catch (...) {
      std::lock_guard lock(self.mutex);
      if (task < self.failed) self.failed = task, self.error = std::current_exception();
    }
  }
};

// Tasks grow along with their number, since each has a plan to make. Powers of two share out
// evenly.
size_t task_count(size_t bytes) {
  size_t count = 1;
  while (count < kMaxTasks && bytes >= kLeastSharedBytes * count * count) count *= 2;
  return count;
}

size_t usable_cpus() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set)
                                                     : std::thread::hardware_concurrency();
}

void run_on_new_threads(Tasks& tasks, size_t thread_count) {
  std::atomic<size_t> next{0};
  auto work = [&] {
    for (size_t task; (task = next++) < tasks.count;) Tasks::run(&tasks, task);
  };
  std::vector<std::thread> threads;
  threads.reserve(thread_count);
  try {
    while (threads.size() + 1 < thread_count) threads.emplace_back(work);
  } catch (const std::system_error&) {
    // The process is at its thread limit; those that did start do all the work.
  }
  work();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void parallel_ranges(const Device& device, int count, size_t bytes,
                     const std::function<void(int, int)>& body) {
  Tasks tasks{body, size_t(count), std::min(size_t(count), task_count(bytes))};
  size_t threads =
      device.parallel_for ? tasks.count : std::min(tasks.count, bytes / kBytesPerNewThread);
  if (threads > 1 && !device.parallel_for) threads = std::min(threads, usable_cpus());
  if (threads <= 1) return body(0, count);
  if (device.parallel_for) {
    device.parallel_for(device.pool, Tasks::run, &tasks, tasks.count);
  } else {
    run_on_new_threads(tasks, threads);
  }
  if (tasks.error) std::rethrow_exception(tasks.error);
}

}  // namespace unpool::cpu
