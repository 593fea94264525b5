#include "cudnn/compiler.h"

#include <atomic>
#include <future>
#include <map>

#include "cuda/runtime.h"
#include "cudnn/saved_choices.h"

namespace unpool::cudnn {
namespace {

constexpr size_t kMostThreads = 16;
constexpr int64_t kLeastBytes = 1 << 17;  // of a layer's result
// Where a precompiled engine can do the same, a compiled kernel gains only a few microseconds, by
// starting sooner. It loses them again in a long convolution, or with few channels. For an unusual
// layer it can also be twice as fast as any other engine.
constexpr double kMostProducts = 2e10;
constexpr int kLeastChannels = 32;
constexpr int kWaiting = -1, kTaken = -2;

struct Announced {
  Layer layer;
  int device = kWaiting;  // the one that `plans` were compiled for
  Plans plans;
};

std::mutex mutex;
auto& announced = *new std::map<Layer, std::weak_ptr<Announced>>;

// Entries that no node keeps are dropped whenever the map has doubled.
void drop_expired() {
  static size_t kept = 0;
  if (announced.size() <= 2 * kept) return;
  for (auto entry = announced.begin(); entry != announced.end();)
    entry = entry->second.expired() ? announced.erase(entry) : std::next(entry);
  kept = announced.size();
}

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

bool is_worth_compiling(const Layer& layer) {
  const int64_t bytes = layer.bytes(layer.out, layer.out_channels);
  if (!layer.timed || layer.groups > 1 || !fits_inside(layer) || bytes < kLeastBytes) return false;
  const double products =
      double(bytes) / element_size(layer.dtype) * layer.in_channels * volume(layer.kernel);
  const bool may_gain = products <= kMostProducts || !layer.is_commonplace();
  return layer.has_coefficients || (layer.in_channels >= kLeastChannels && may_gain);
}

std::shared_ptr<void> announce(const Layer& layer) {
  const std::lock_guard lock(mutex);
  drop_expired();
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
    for (const auto& entry : announced) {
      const std::shared_ptr<Announced> other = entry.second.lock();
      if (other && other->device == kWaiting && load_choice(other->layer)) other->device = kTaken;
      if (other && (other->device == kWaiting || other == own)) waiting.push_back(other);
    }
    compile(waiting, device);
  }
  own->device = kTaken;
  return std::move(own->plans);
}

}  // namespace unpool::cudnn
