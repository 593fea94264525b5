#include "cudnn/plan.h"

#include <optional>

#include "core/kernels.h"

namespace unpool::cudnn {
namespace {

constexpr int kMostConfigs = 40, kMostKnobs = 24, kMostNotes = 16;
// Where an engine with tensor cores exists, one without them is tried only from these first places.
constexpr size_t kFavourites = 3;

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
  Engine result{form,
                engine.get(kEngineIndex).at(0),
                {},
                has_tensor_cores,
                contains(engine.get(kBehaviorNotes, kMostNotes), kCompiles)};
  for (const Descriptor& knob : config.get(kConfigKnobs, kKnob, kMostKnobs))
    result.knobs.emplace_back(knob.get(kKnobName).at(0), knob.get(kKnobValue).at(0));
  return result;
}

// `wants(engine, plans so far)` picks among the engines that the heuristics name.
template <class Wants>
Plans ranked_plans(const Layer& layer, Form form, Value mode, size_t most, const Handle& handle,
                   Wants wants) {
  std::vector<Descriptor> configs;
  try {
    configs = Descriptor(kHeuristic)
                  .set(kHeuristicMode, {mode})
                  .set(kHeuristicGraph, {describe(layer, form, handle)})
                  .finish()
                  .get(kResults, kConfig, kMostConfigs);
  } catch (const Refusal&) {  // It knows no engine for this graph.
  }
  Plans plans;
  for (size_t i = 0; i < configs.size() && plans.size() < most; ++i) {
    try {
      const std::optional<Engine> engine = engine_of(configs[i], layer, form);
      if (engine && wants(*engine, plans))
        plans.push_back(std::make_shared<Plan>(layer, *engine, configs[i], handle));
    } catch (const Refusal&) {  // The heuristics name engines that then refuse the layer.
    }
  }
  return plans;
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
  job.border = {{layer.border_along(0), layer.border_along(1), layer.border_along(2)}};
  if (!layer.has_border())  // The spatial axes are one long row.
    job.border = {{{0, 0, 1}, {0, 0, 1}, {volume(layer.out) - 1, 0, volume(layer.out)}}};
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

void Plan::run(const ConvolutionOperands& operands, const Device& device,
               const Handle& handle) const {
  const bool is_inside = engine_.form == Form::kInside;
  ConvolutionOperands theirs = operands;
  if (!is_inside && layer_.has_border())
    theirs.y = static_cast<char*>(device.workspace) + layer_.engine_workspace();
  const Descriptor pointers = addresses(layer_, engine_.form, theirs, device.workspace);
  {
    const std::lock_guard lock(mutex_);
    plan_.execute(handle, pointers);
  }
  if (is_inside && layer_.has_border())
    cuda::fill_border(layer_, operands.y, device);
  else if (!is_inside && (layer_.has_stage() || layer_.has_border()))
    cuda::fused_pass(pass_after(layer_, operands, theirs.y), device);
}

Plans precompiled_plans(const Layer& layer, Form form, int most, const Handle& handle) {
  const bool is_inside = form == Form::kInside;
  auto wants = [&](const Engine& engine, const Plans& before) {
    if (engine.is_compiled) return false;
    if (engine.has_tensor_cores) return true;
    // Without tensor cores, an engine that does the stage is far slower than a bare one.
    return !is_inside && (before.size() < kFavourites || !before[0]->engine().has_tensor_cores);
  };
  const Plans plans = ranked_plans(layer, form, kRanked, most, handle, wants);
  if (is_inside || !plans.empty()) return plans;
  return ranked_plans(layer, form, kFallbacks, most, handle, wants);
}

Plans compiled_plans(const Layer& layer, const Handle& handle) {
  // An engine's first settings are nearly always its best, but the first engine need not be.
  auto wants = [](const Engine& engine, const Plans& before) {
    return engine.is_compiled && (before.empty() || before[0]->engine().index != engine.index);
  };
  return ranked_plans(layer, Form::kInside, kRanked, 2, handle, wants);
}

std::shared_ptr<const Plan> plan_with(const Engine& engine, const Layer& layer,
                                      const Handle& handle) {
  try {
    Descriptor config(kConfig);
    config.set(kConfigEngine, {Descriptor(kEngine)
                                   .set(kEngineGraph, {describe(layer, engine.form, handle)})
                                   .set(kEngineIndex, {engine.index})
                                   .finish()});
    std::vector<Descriptor> knobs;
    for (auto [name, value] : engine.knobs)
      knobs.push_back(Descriptor(kKnob).set(kKnobName, {name}).set(kKnobValue, {value}).finish());
    if (!knobs.empty()) config.set(kConfigKnobs, knobs);
    return std::make_shared<Plan>(layer, engine, config.finish(), handle);
  } catch (const Refusal&) {
    return nullptr;
  }
}

}  // namespace unpool::cudnn
