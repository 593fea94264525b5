#include "cudnn/compiler.h"

#include <atomic>
#include <future>
#include <map>

#include "cuda/runtime.h"

namespace unpool::cudnn {
namespace {

constexpr size_t kMostThreads = 16;
constexpr int kWaiting = -1, kTaken = -2;

struct Announced {
  Layer layer;
  int device = kWaiting;  // the one that `plans` were compiled for
  Plans plans;
};

std::mutex mutex;
auto& announced = *new std::map<Layer, std::weak_ptr<Announced>>;

void compile(const std::vector<std::shared_ptr<Announced>>& layers, int device) {
  std::atomic<size_t> next{0};
  auto work = [&] {
    cuda::use_device(device);
    const Handle handle = make_handle(nullptr);
    for (size_t i; (i = next++) < layers.size();) {
      layers[i]->plans = compiled_plans(layers[i]->layer, handle);
      layers[i]->device = device;
    }
  };
  const size_t cores = std::max(std::thread::hardware_concurrency(), 1u);
  std::vector<std::future<void>> workers(std::min({layers.size(), cores, kMostThreads}));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

}  // namespace

std::shared_ptr<void> announce(const Layer& layer) {
  const std::lock_guard lock(mutex);
  for (auto entry = announced.begin(); entry != announced.end();)
    entry = entry->second.expired() ? announced.erase(entry) : std::next(entry);
  std::shared_ptr<Announced> kept = announced[layer].lock();
  if (!kept) announced[layer] = kept = std::make_shared<Announced>(Announced{layer});
  return kept;
}

Plans take_compiled_plans(const Layer& layer) {
  const std::lock_guard lock(mutex);
  const auto found = announced.find(layer);
  const std::shared_ptr<Announced> own = found == announced.end() ? nullptr : found->second.lock();
  if (!own) return {};
  if (const int device = cuda::current_device(); own->device != device) {
    std::vector<std::shared_ptr<Announced>> waiting;
    for (const auto& entry : announced)
      if (auto other = entry.second.lock(); other && (other->device == kWaiting || other == own))
        waiting.push_back(other);
    compile(waiting, device);
  }
  own->device = kTaken;
  return std::move(own->plans);
}

}  // namespace unpool::cudnn
