// The ways in which cuDNN can run a layer.
#pragma once

#include <mutex>

#include "cudnn/graph.h"

namespace unpool::cudnn {

using Knobs = std::vector<std::pair<int, int64_t>>;

// An engine with its settings. It often suits other sizes of the same layer too.
struct Engine {
  Form form;
  int64_t index;
  Knobs knobs;
  bool has_tensor_cores;
};

// An engine that is ready for one size of a layer.
class Plan {
 public:
  // Compiles a kernel if the engine needs that. Throws a Refusal if it cannot run the layer.
  Plan(const Layer& layer, const Engine& engine, const Descriptor& config, const Handle& handle);
  // Makes a plan again from its `text`, without a compiler.
  Plan(const Layer& layer, const Engine& engine, const std::vector<char>& text,
       const Handle& handle);

  // cuDNN's own record of the plan, which holds any compiled kernel.
  std::vector<char> text() const { return plan_.get_text(kPlanText); }
  const Engine& engine() const { return engine_; }
  // Queues the whole layer. The handle belongs to the device's stream.
  void run(const ConvolutionOperands& operands, const Device& device, const Handle& handle) const;

 private:
  const Layer layer_;
  const Engine engine_;
  const Handle planned_with_;
  const Descriptor plan_;
  mutable std::mutex mutex_;  // cuDNN does not promise that two threads can share a plan.
};

using Plans = std::vector<std::shared_ptr<const Plan>>;

// Up to `most` plans that need no compiler, in the order that cuDNN's heuristics expect to be best.
// Like all plans from this file, they give the same bits in every run.
Plans precompiled_plans(const Layer& layer, Form form, size_t most, const Handle& handle);

// The engines of cuDNN that compile a kernel for this layer's stage. Each takes about a second.
Plans compiled_plans(const Layer& layer, const Handle& handle);

// Null if the engine cannot run this layer.
std::shared_ptr<const Plan> plan_with(const Engine& engine, const Layer& layer,
                                      const Handle& handle);

}  // namespace unpool::cudnn
