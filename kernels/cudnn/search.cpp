#include "cudnn/search.h"

#include <cmath>

#include "core/error.h"
#include "cuda/stopwatch.h"
#include "cudnn/compiler.h"

namespace unpool::cudnn {
namespace {

// On an H100, the fastest engine has been as far down the heuristics' list as place 20.
constexpr int kTried = 20;
constexpr int kTriedAsCheck = 3;  // of the separate form, where precompiled engines do the stage
// A later plan must be this much faster, so that noise seldom changes the choice.
constexpr float kClearGain = 0.97f;
constexpr float kRoundMicroseconds = 150;

void append(Plans& plans, const Plans& more) {
  plans.insert(plans.end(), more.begin(), more.end());
}

// An engine can still refuse at its first launch, which also loads its kernel.
Plans those_that_run(const Plans& plans, const Trial& trial, size_t most = SIZE_MAX) {
  Plans working;
  for (size_t i = 0; i < plans.size() && working.size() < most; ++i) {
    try {
      plans[i]->run(trial.operands, trial.device, trial.handle);
      working.push_back(plans[i]);
    } catch (const Refusal&) {
    }
  }
  return working;
}

// Only the stages that are given as coefficients need a compiler.
Plans precompiled_inside(const Trial& trial, int most) {
  const Layer& layer = trial.layer;
  if (!fits_inside(layer) || layer.has_coefficients || !(layer.has_stage() || layer.has_border()))
    return {};
  return precompiled_plans(layer, Form::kInside, most, trial.handle);
}

void require_any(const Plans& plans) {
  require(!plans.empty(), "cuDNN has no engine for this convolution");
}

// The least of two rounds, since other work on the GPU can spoil one.
std::vector<float> times_of(const Plans& plans, int repeats, const Trial& trial) {
  std::vector<float> times = cuda::time_each(
      2 * plans.size(), repeats, trial.device.stream,
      [&](size_t i) { plans[i % plans.size()]->run(trial.operands, trial.device, trial.handle); });
  for (size_t i = 0; i < plans.size(); ++i) times[i] = std::min(times[i], times[i + plans.size()]);
  times.resize(plans.size());
  return times;
}

}  // namespace

std::shared_ptr<const Plan> likeliest_plan(const Trial& trial) {
  Plans plans;
  if (trial.layer.groups == 1) plans = those_that_run(precompiled_inside(trial, 1), trial);
  if (plans.empty())
    plans = those_that_run(
        precompiled_plans(trial.layer, Form::kSeparate, kTriedAsCheck, trial.handle), trial, 1);
  require_any(plans);
  return plans[0];
}

std::shared_ptr<const Plan> fastest_plan(const Trial& trial) {
  Plans plans = precompiled_inside(trial, kTried);
  const int separate = plans.size() < kTriedAsCheck ? kTried : kTriedAsCheck;
  append(plans, take_compiled_plans(trial.layer));
  append(plans, precompiled_plans(trial.layer, Form::kSeparate, separate, trial.handle));
  plans = those_that_run(plans, trial);
  require_any(plans);

  // Single runs find those that have a chance. They are then timed with more care.
  const std::vector<float> rough = times_of(plans, 1, trial);
  const float least = *std::min_element(rough.begin(), rough.end());
  Plans finalists;
  for (size_t i = 0; i < plans.size(); ++i)
    if (rough[i] < 1.3f * least + 3) finalists.push_back(plans[i]);
  const int repeats = int(std::clamp(std::ceil(kRoundMicroseconds / least), 1.0f, 8.0f));
  const std::vector<float> times = times_of(finalists, repeats, trial);
  size_t best = 0;
  for (size_t i = 1; i < finalists.size(); ++i)
    if (times[i] < kClearGain * times[best]) best = i;
  return finalists[best];
}

}  // namespace unpool::cudnn
