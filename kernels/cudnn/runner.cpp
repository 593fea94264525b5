#include "cudnn/runner.h"

#include <deque>
#include <map>

#include "cuda/runtime.h"
#include "cudnn/compiler.h"
#include "cudnn/saved_choices.h"
#include "cudnn/search.h"

namespace unpool::cudnn {
namespace {

constexpr size_t kPlansKept = 16, kChoicesKept = 4096;
// From this many results on, every engine fills a large GPU, and so their ranking stays the same.
constexpr double kManyResults = 1 << 22;

// A process makes each choice once, so that equal layers always give equal bits.
struct Choice {
  Engine engine;
  std::weak_ptr<const Plan> plan;
};
std::mutex choosing;
auto& choices = *new std::map<std::pair<int, Layer>, Choice>;  // by device and layer

// The handle for a stream, which lasts as long as a node or a plan uses it.
Handle handle_for(int device, void* stream) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::pair<int, void*>, std::weak_ptr<void>>;
  const std::lock_guard lock(mutex);
  Handle handle = handles[{device, stream}].lock();
  if (!handle) handles[{device, stream}] = handle = make_handle(stream);
  return handle;
}

double result_count(const Layer& layer) {
  return double(layer.samples) * volume(layer.out) * layer.out_channels;
}

class CachingRunner final : public Runner {
 public:
  explicit CachingRunner(const std::optional<Layer>& expected) {
    if (expected && is_worth_compiling(*expected)) announced_ = announce(*expected);
  }

  void run(const Layer& layer, const ConvolutionOperands& operands, const Device& device) override {
    const std::lock_guard lock(mutex_);
    const int gpu = cuda::current_device();
    Handle& handle = handles_[{gpu, device.stream}];
    if (!handle) handle = handle_for(gpu, device.stream);
    const Key key{gpu, layer};
    auto found = std::find_if(plans_.begin(), plans_.end(), [&](const auto& kept) {
      return !(kept.first < key) && !(key < kept.first);
    });
    if (found == plans_.end()) {
      auto plan = choose(key, {layer, operands, device, handle});
      // The first plan stays, because it may own a compiled kernel that a CUDA graph launches.
      if (plans_.size() == kPlansKept) plans_.erase(plans_.begin() + 1);
      found = plans_.insert(plans_.end(), {key, plan});
    }
    found->second->run(operands, device, handle);
  }

 private:
  using Key = std::pair<int, Layer>;

  std::shared_ptr<const Plan> choose(const Key& key, const Trial& trial) {
    const std::lock_guard lock(choosing);
    std::shared_ptr<const Plan> plan;
    if (const auto known = choices.find(key); known != choices.end()) {
      plan = known->second.plan.lock();
      if (!plan) plan = remake(known->second.engine, trial);
    }
    if (!plan) plan = search(trial);
    if (choices.size() == kChoicesKept) choices.clear();
    choices[key] = {plan->engine(), plan};
    if (plan->engine().form != Form::kCompiled && !engine_for_similar_size(trial.layer))
      engines_.emplace_back(result_count(trial.layer), plan->engine());
    return plan;
  }

  static std::shared_ptr<const Plan> remake(const Engine& engine, const Trial& trial) {
    if (engine.form != Form::kCompiled) return plan_with(engine, trial.layer, trial.handle);
    for (const auto& plan : take_compiled_plans(trial.layer))
      if (plan->engine().index == engine.index) return plan;
    return nullptr;
  }

  static std::shared_ptr<const Plan> saved_plan(const Trial& trial) {
    const std::optional<SavedChoice> saved = load_choice(trial.layer);
    if (!saved) return nullptr;
    try {
      if (!saved->compiled.empty())
        return std::make_shared<Plan>(trial.layer, saved->engine, saved->compiled, trial.handle);
    } catch (const Refusal&) {  // The compiler may still make the same kernel.
    }
    std::shared_ptr<const Plan> plan = remake(saved->engine, trial);
    if (!plan) forget_choice(trial.layer);
    return plan;
  }

  // Of several processes that time a layer at once, all take the choice of the first to finish.
  static std::shared_ptr<const Plan> timed_plan(const Trial& trial) {
    if (auto saved = saved_plan(trial)) return saved;
    const std::shared_ptr<const Plan> fastest = fastest_plan(trial);
    const auto earlier = save_choice(trial.layer, *fastest) ? nullptr : saved_plan(trial);
    return earlier ? earlier : fastest;
  }

  // Timing takes too long to be done for each size, so only the first one gets it.
  std::shared_ptr<const Plan> search(const Trial& trial) const {
    if (!trial.layer.timed || cuda::is_capturing(trial.device.stream)) return likeliest_plan(trial);
    if (plans_.empty()) return timed_plan(trial);
    if (const Engine* engine = engine_for_similar_size(trial.layer))
      if (auto plan = plan_with(*engine, trial.layer, trial.handle)) return plan;
    return likeliest_plan(trial);
  }

  const Engine* engine_for_similar_size(const Layer& layer) const {
    for (const auto& [count, engine] : engines_) {
      const double a = std::min(count, kManyResults),
                   b = std::min(result_count(layer), kManyResults);
      if (a <= 4 * b && b <= 4 * a) return &engine;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::map<std::pair<int, void*>, Handle> handles_;
  std::shared_ptr<void> announced_;
  std::deque<std::pair<Key, std::shared_ptr<const Plan>>> plans_;  // the oldest first
  std::vector<std::pair<double, Engine>> engines_;  // each with the count that it was chosen for
};

}  // namespace

std::unique_ptr<Runner> make_runner(const std::optional<Layer>& expected) {
  return std::make_unique<CachingRunner>(expected);
}

}  // namespace unpool::cudnn
