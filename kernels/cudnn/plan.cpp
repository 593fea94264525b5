#include "cudnn/plan.h"

#include <functional>
#include <optional>
#include <set>

#include "core/kernels.h"

namespace unpool::cudnn {
namespace {

constexpr int kMostConfigs = 40, kMostKnobs = 24, kMostNotes = 16;
// Where an engine with tensor cores exists, one without them is tried only from these first places.
constexpr size_t kFavourites = 3;
// The quick heuristics name fewer engines than this only for a layer that they know little about.
constexpr size_t kUsualPlans = 8;

bool contains(const std::vector<int>& notes, Value note) {
  return std::find(notes.begin(), notes.end(), note) != notes.end();
}

// Nothing for an engine whose results we do not want. An FFT spreads one NaN over the whole image.
std::optional<Engine> engine_of(const Descriptor& config, const Layer& layer, Form form) {
  const Descriptor engine = config.get(kConfigEngine, kEngine).at(0);
  const std::vector<int> notes = engine.get(kNumericalNotes, kMostNotes);
  const bool has_tensor_cores = contains(notes, kTensorCores);
  if (contains(notes, kNotRepeatable) || contains(notes, kFft) || contains(notes, kNarrowsInputs) ||
      (has_tensor_cores && layer.dtype == UNPOOL_FLOAT32 && !layer.tf32))
    return {};
  if (contains(engine.get(kBehaviorNotes, kMostNotes), kCompiles) != (form == Form::kCompiled))
    return {};
  Engine result{form, engine.get(kEngineIndex).at(0), {}, has_tensor_cores};
  for (const Descriptor& knob : config.get(kConfigKnobs, kKnob, kMostKnobs))
    result.knobs.emplace_back(knob.get(kKnobName).at(0), knob.get(kKnobValue).at(0));
  return result;
}

Descriptor configure(const Engine& engine, const Layer& layer, const Handle& handle) {
  Descriptor config(kConfig);
  config.set(kConfigEngine, {Descriptor(kEngine)
                                 .set(kEngineGraph, {describe(layer, engine.form, handle)})
                                 .set(kEngineIndex, {engine.index})
                                 .finish()});
  std::vector<Descriptor> knobs;
  for (auto [name, value] : engine.knobs)
    knobs.push_back(Descriptor(kKnob).set(kKnobName, {name}).set(kKnobValue, {value}).finish());
  if (!knobs.empty()) config.set(kConfigKnobs, knobs);
  return config.finish();
}

// Collects the plans for one form of a layer.
class Collector {
 public:
  // `wants(engine, plans so far)` picks among the engines that are offered.
  using Wants = std::function<bool(const Engine&, const Plans&)>;

  Collector(const Layer& layer, Form form, size_t most, const Handle& handle, Wants wants)
      : layer_(layer), form_(form), most_(most), handle_(handle), wants_(std::move(wants)) {}

  // Offers the engines that these heuristics name for `model`, which is the layer or one like it.
  void ask(Value mode, const Layer& model) {
    const bool is_own = !(model < layer_ || layer_ < model);
    for (const Descriptor& config : configs(mode, model)) {
      if (plans.size() == most_) return;
      try {
        const std::optional<Engine> engine = engine_of(config, layer_, form_);
        if (!engine || !wants_(*engine, plans) ||
            !seen_.emplace(engine->index, engine->knobs).second)
          continue;
        const Descriptor own = is_own ? config : configure(*engine, layer_, handle_);
        plans.push_back(std::make_shared<Plan>(layer_, *engine, own, handle_));
      } catch (const Refusal&) {  // The heuristics name engines that then refuse the layer.
      }
    }
  }

  size_t count_with_tensor_cores() const {
    return std::count_if(plans.begin(), plans.end(),
                         [](auto& plan) { return plan->engine().has_tensor_cores; });
  }

  Plans plans;

 private:
  std::vector<Descriptor> configs(Value mode, const Layer& model) const {
    try {
      return Descriptor(kHeuristic)
          .set(kHeuristicMode, {mode})
          .set(kHeuristicGraph, {describe(model, form_, handle_)})
          .finish()
          .get(kResults, kConfig, kMostConfigs);
    } catch (const Refusal&) {  // They know no engine for this graph.
      return {};
    }
  }

  const Layer& layer_;
  const Form form_;
  const size_t most_;
  const Handle& handle_;
  const Wants wants_;
  std::set<std::pair<int64_t, Knobs>> seen_;
};

// A layer with the same numbers of products, but the most common geometry.
Layer commonplace(Layer layer) {
  layer.stride = layer.dilation = kOnes;
  layer.pads = {};
  Axes<int>& larger = layer.transposed ? layer.out : layer.in;
  const Axes<int> smaller = layer.transposed ? layer.in : layer.out;
  for (int axis = 0; axis < 3; ++axis) larger[axis] = smaller[axis] + layer.kernel[axis] - 1;
  return layer;
}

// The stage and the pad as a pass of ours, from `sums` to y. They may be the same tensor.
FusedJob pass_after(const Layer& layer, const ConvolutionOperands& operands, void* sums) {
  const int channels = layer.out_channels;
  auto view = [&](void* data, const Axes<int>& size) {
    return View::dense(data, channels, size, View::kChannelsLast);
  };
  FusedJob job{layer.dtype, layer.samples};
  const auto* rows = static_cast<const float*>(operands.coefficients);
  job.x = {view(sums, layer.out), {rows, operands.bias, channels, 0, layer.activation}, channels};
  if (layer.has_residual) job.residual = view(operands.residual, layer.out);
  job.residual_is_post = !layer.has_residual || layer.residual_is_post;
  job.post = {static_cast<const float*>(operands.post_coefficients), nullptr, channels, 0,
              layer.post_activation};
  job.y = view(operands.y, layer.bordered());
  job.output_channels = channels;
  job.border = layer.borders();
  job.merge_rows();
  return job;
}

}  // namespace

Plan::Plan(const Layer& layer, const Engine& engine, const Descriptor& config, const Handle& handle)
    : layer_(layer),
      engine_(engine),
      planned_with_(handle),
      plan_(
          Descriptor(kPlan).set(kPlanHandle, {handle.get()}).set(kPlanConfig, {config}).finish()) {
  if (plan_.get(kPlanWorkspace).at(0) > layer.engine_workspace())
    throw Refusal("the engine needs too much scratch memory");
}

Plan::Plan(const Layer& layer, const Engine& engine, const std::vector<char>& text,
           const Handle& handle)
    : layer_(layer),
      engine_(engine),
      planned_with_(handle),
      plan_(Descriptor(kPlan).set(kPlanHandle, {handle.get()}).set(kPlanText, text).finish()) {}

void Plan::run(const ConvolutionOperands& operands, const Device& device,
               const Handle& handle) const {
  const bool is_inside = engine_.form != Form::kSeparate;
  ConvolutionOperands theirs = operands;
  if (!is_inside && layer_.has_border())
    theirs.y = static_cast<char*>(device.workspace) + layer_.engine_workspace();
  const Descriptor pointers = addresses(layer_, engine_.form, theirs, device.workspace);
  {
    const std::lock_guard lock(mutex_);
    plan_.execute(handle, pointers);
  }
  if (is_inside && layer_.has_border())
    cuda::fill_border({operands.y, layer_.samples, layer_.out_channels * element_size(layer_.dtype),
                       layer_.borders(), kOnes},
                      device);
  else if (!is_inside && (layer_.has_stage() || layer_.has_border()))
    cuda::fused_pass(pass_after(layer_, operands, theirs.y), device);
}

Plans precompiled_plans(const Layer& layer, Form form, size_t most, const Handle& handle) {
  const bool is_bare = form == Form::kSeparate;
  auto wants = [&](const Engine& engine, const Plans& before) {
    // Without tensor cores, an engine that does the stage is far slower than a bare one.
    return engine.has_tensor_cores ||
           (is_bare && (!layer.may_use_tensor_cores() || before.size() < kFavourites));
  };
  Collector found(layer, form, most + (is_bare ? kFavourites : 0), handle, wants);
  found.ask(kRanked, layer);
  // For some dilations and strides, the heuristics miss engines that are hundreds of times faster.
  if (layer.may_use_tensor_cores() &&
      found.count_with_tensor_cores() < std::min(most, kUsualPlans)) {
    found.ask(kRanked, commonplace(layer));
    if (is_bare && most >= kUsualPlans) found.ask(kRankedSlowly, layer);
  }
  if (is_bare && found.plans.empty()) found.ask(kFallbacks, layer);
  // A slow engine can be the first that the heuristics name because they know no other.
  if (layer.may_use_tensor_cores() && layer.in_channels >= 16)
    std::stable_partition(found.plans.begin(), found.plans.end(),
                          [](auto& plan) { return plan->engine().has_tensor_cores; });
  found.plans.resize(std::min(found.plans.size(), most));
  return found.plans;
}

Plans compiled_plans(const Layer& layer, const Handle& handle) {
  // An engine's first settings are nearly always its best, but the first engine need not be.
  auto wants = [](const Engine& engine, const Plans& before) {
    return before.empty() || before[0]->engine().index != engine.index;
  };
  Collector found(layer, Form::kCompiled, layer.has_coefficients ? 2 : 1, handle, wants);
  found.ask(kRanked, layer);
  return found.plans;
}

std::shared_ptr<const Plan> plan_with(const Engine& engine, const Layer& layer,
                                      const Handle& handle) {
  try {
    return std::make_shared<Plan>(layer, engine, configure(engine, layer, handle), handle);
  } catch (const Refusal&) {
    return nullptr;
  }
}

}  // namespace unpool::cudnn
