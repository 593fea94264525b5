#include "core/node.h"

#include "core/tensor_checks.h"

namespace unpool {

int64_t evaluate(const unpool_axis_rule& rule, int64_t n) {
  __int128 top = __int128{rule.a} * n + rule.b;
  if (rule.c > 1) top = (top - (top < 0 ? rule.c - 1 : 0)) / rule.c;
  return int64_t(std::clamp<__int128>(top, INT64_MIN, INT64_MAX));
}

int Node::output_rank(int output, int rank) const {
  const bool exists = output >= 0 && output < output_count();
  return exists && entry_.info.outputs[output].role == UNPOOL_COEFFICIENTS ? 3 : rank;
}

void Node::infer(const unpool_tensor* inputs, int input_count, unpool_tensor* outputs) const {
  check_inputs(inputs, input_count);
  for (int o = 0; o < output_count(); ++o) {
    unpool_axis_rule rule[UNPOOL_MAX_RANK];
    rules(o, inputs[0].rank, input_count, rule);
    int dtype = entry_.info.outputs[o].dtype;
    outputs[o] = {nullptr, dtype ? dtype : inputs[0].dtype, output_rank(o, inputs[0].rank), {}};
    for (int i = 0; i < outputs[o].rank; ++i) {
      const unpool_tensor& source = inputs[rule[i].input];
      bool is_size = entry_.info.inputs[rule[i].input].role == UNPOOL_SIZE;
      auto* values = is_size ? static_cast<const int64_t*>(source.data) : source.shape;
      require(values != nullptr, "the size input has no data");
      outputs[o].shape[i] = evaluate(rule[i], values[rule[i].axis]);
    }
    correct(outputs[o]);
  }
  workspace(inputs, input_count, outputs);  // for its checks
}

void Node::check_first_input(const unpool_tensor& x) const {
  const auto& types = entry_.definition.dtypes;
  require(std::find(types.begin(), types.end(), x.dtype) != types.end(), "does not take ",
          type_name(x.dtype));
  require(*std::min_element(x.shape, x.shape + x.rank) >= 0, "the input has shape ", ShapeOf{x});
}

void Node::check_memory(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                        const unpool_context& context) const {
  require(kHasCuda || !context.cuda, "this build has no CUDA kernels; reinstall with nvcc on PATH");
  for (int i = 0; i < input_count; ++i)
    if (inputs[i].dtype) check_data(entry_.info.inputs[i], inputs[i]);
  for (int i = 0; i < output_count(); ++i) check_data(entry_.info.outputs[i], outputs[i]);
}

}  // namespace unpool
