// A convolution by cuDNN, with the stage and the pad that follow it.
#include "core/kernels.h"
#include "core/node.h"
#include "core/tensor_checks.h"
#include "cudnn/runner.h"
#include "ops/padding.h"
#include "ops/sliding_window.h"

namespace unpool {
namespace {

constexpr int kMostChannels = 1 << 20, kVectorBytes = 16;
enum Input { kXInput, kWeights, kBias, kCoefficients, kResidual, kPostCoefficients, kInputCount };

class ConvolutionNode final : public Node {
 public:
  ConvolutionNode(const Entry& entry, const Attributes& given)
      : Node(entry),
        window_(given, "window_pads"),
        padding_(given),
        phase_padding_(given),
        blocks_(given.per_axis("blocks", 1, kOnes)) {
    require(given.flag("inner_axes"), "takes only channels-last tensors");
    layer_.spatial_rank = given.spatial_rank();
    layer_.dtype = given.flag("float16") ? UNPOOL_FLOAT16 : UNPOOL_FLOAT32;
    layer_.in_channels = given.integer("channels", 1, kMostChannels);
    layer_.stored_channels = given.integer("stored_channels", layer_.in_channels, kMostChannels);
    layer_.out_channels = given.integer("output_channels", 1, kMostChannels);
    layer_.groups = given.integer("groups", 1);
    layer_.kernel = window_.kernel, layer_.stride = window_.stride;
    layer_.dilation = window_.dilation, layer_.pads = window_.pads;
    layer_.transposed = given.flag("transposed");
    const int stage_input = given.integer("stage_input", 0, 2);
    layer_.has_bias = stage_input == 1, layer_.has_coefficients = stage_input == 2;
    const int residual_stage = given.integer("residual_stage", 0, 2);
    layer_.has_residual = residual_stage > 0, layer_.residual_is_post = residual_stage == 2;
    layer_.has_post = given.has("post_activation");
    layer_.post_activation = activation_in(given, "post_activation");
    require(layer_.has_post || !layer_.residual_is_post, "there is no stage 2 for the residual");
    layer_.activation = activation_in(given, "activation");
    layer_.border = given.pads(0), layer_.border_mode = padding_.mode;
    layer_.tf32 = given.flag("tf32"), layer_.timed = given.flag("timed");
    if (given.has("output_padding")) output_padding_ = given.per_axis("output_padding", 0);
    for (int axis = 0; axis < 3 - layer_.spatial_rank; ++axis) output_padding_[axis] = 0;
    require(layer_.in_channels % layer_.groups == 0 && layer_.out_channels % layer_.groups == 0,
            "the channels are no multiple of 'groups'");
    const double taps = double(window_.kernel[0]) * window_.kernel[1] * window_.kernel[2];
    require(taps * layer_.in_channels / layer_.groups * layer_.out_channels <= kMaxElements,
            "the weights are past the limit of ", kMaxElements, " elements");
    require(!layer_.has_residual || !layer_.has_border(), "a residual goes with no 'pads'");
    phase_padding_.pads = given.pads(0, "phase_pads");
    const double phases = double(blocks_[0]) * blocks_[1] * blocks_[2];
    require(phases <= layer_.out_channels && layer_.out_channels % volume(blocks_) == 0,
            "the output channels are no multiple of 'blocks'");
    has_phase_pads_ = given.has("phase_pads");
    require(!has_phase_pads_ || !layer_.has_border(), "'phase_pads' go with no 'pads'");

    std::optional<Layer> expected;
    layer_.has_fixed_size = given.has("expected_size");
    if (layer_.has_fixed_size) {
      expected = sized(given.integer("expected_batch", 1), given.per_axis("expected_size", 1));
    }
    if constexpr (kHasCuda) runner_ = cudnn::make_runner(expected);
  }

  int output_count() const override { return 1; }

  void rules(int output, int rank, int, unpool_axis_rule* rules) const override {
    require(output == 0, "there is no output ", output);
    require(rank == layer_.spatial_rank + 2, "with ", layer_.spatial_rank,
            " spatial axes the input needs rank ", layer_.spatial_rank + 2, ", not ", rank);
    rules[0] = {0, 0, 1, 0, 1};
    rules[rank - 1] = {0, 0, 0, layer_.out_channels, 1};
    for (int i = 1, axis = 3 - layer_.spatial_rank; axis < 3; ++i, ++axis) {
      rules[i] = rule(axis);
      rules[i].axis = i;
      rules[i].b += layer_.border.total(axis) * rules[i].c;
    }
  }

  size_t workspace(const unpool_tensor* inputs, int count,
                   const unpool_tensor* outputs) const override {
    return checked_layer(inputs, count, outputs[0]).workspace();
  }

  void run(const unpool_tensor* inputs, int count, const unpool_tensor* outputs,
           const unpool_context& context) const override {
    Layer layer = checked_layer(inputs, count, outputs[0]);
    check_memory(inputs, count, outputs, context);
    require(context.cuda, "runs only on a GPU");
    require(!context.stored_channels_last, "takes tensors only as their shapes describe them");
    require(context.workspace && uintptr_t(context.workspace) % 128 == 0,
            "needs a workspace that is aligned to 128 bytes");
    auto data = [&](Input i) { return i < count && inputs[i].dtype ? inputs[i].data : nullptr; };
    const ConvolutionOperands operands{
        data(kXInput),   data(kWeights),          data(kBias),    data(kCoefficients),
        data(kResidual), data(kPostCoefficients), outputs[0].data};
    for (void* address : {operands.x, operands.weights, operands.bias, operands.coefficients,
                          operands.residual, operands.post_coefficients, operands.y})
      while (uintptr_t(address) % layer.alignment) layer.alignment /= 2;
    if (layer.samples == 0) return;
    const Device device{context, nullptr, 0};
    runner_->run(layer, operands, device);
    if constexpr (kHasCuda) {
      if (has_phase_pads_) cuda::fill_border(phase_border(layer, operands.y), device);
    }
  }

 private:
  // The size of the convolution's own result.
  unpool_axis_rule rule(int axis) const {
    const int64_t stride = window_.stride[axis];
    const int64_t lost = window_.reach(axis) - window_.pads.total(axis) - stride;
    if (layer_.transposed) return {0, 0, stride, lost + output_padding_[axis], 1};
    return {0, 0, 1, -lost, stride};
  }

  BorderJob phase_border(const Layer& layer, void* y) const {
    const int bytes = layer.out_channels / volume(blocks_) * element_size(layer.dtype);
    BorderJob job{y, layer.samples, bytes, {}, blocks_};
    for (int axis = 0; axis < 3; ++axis)
      job.border[axis] = phase_padding_.along(axis, int(inside_phase_pads(axis, layer.out[axis])));
    return job;
  }

  int64_t inside_phase_pads(int axis, int64_t out) const {
    return out * blocks_[axis] - phase_padding_.pads.total(axis);
  }

  Layer sized(int64_t samples, const Axes<int>& in) const {
    Layer layer = layer_;
    double in_elements = layer.stored_channels, out_elements = layer.out_channels;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t out = evaluate(rule(axis), in[axis]);
      padding_.check(axis, out);
      phase_padding_.check(axis, inside_phase_pads(axis, out));
      window_.check_limit(axis, in[axis] + layer.border.total(axis) * window_.stride[axis]);
      in_elements *= in[axis], out_elements *= out + layer.border.total(axis);
      layer.out[axis] = int(out);
    }
    const double most = std::max(in_elements, out_elements);
    require(most <= kMaxElements, "one sample is past the limit of ", kMaxElements, " elements");
    require(samples <= kMaxElements && samples * most <= kMaxTensorElements,
            "the batch is too large");
    layer.samples = int(samples), layer.in = in, layer.alignment = kVectorBytes;
    return layer;
  }

  unpool_tensor shaped(int64_t count, const Axes<int>& size, int channels) const {
    unpool_tensor tensor{nullptr, layer_.dtype, layer_.spatial_rank + 2, {count}};
    std::copy(size.axis + 3 - layer_.spatial_rank, size.axis + 3, tensor.shape + 1);
    tensor.shape[tensor.rank - 1] = channels;
    return tensor;
  }

  void check_inputs(const unpool_tensor* inputs, int count) const override {
    require(count > kWeights && count <= kInputCount, "got ", count, " inputs; it takes 2 to ",
            int(kInputCount));
    unpool_axis_rule unused[UNPOOL_MAX_RANK];
    rules(0, inputs[0].rank, count, unused);
    check_first_input(inputs[0]);
  }

  Layer checked_layer(const unpool_tensor* inputs, int count, const unpool_tensor& y) const {
    check_inputs(inputs, count);
    Axes<int> in = kOnes;
    for (int i = 1, axis = 3 - layer_.spatial_rank; axis < 3; ++i, ++axis) {
      const int64_t size = inputs[0].shape[i];
      require(size > 0 && size <= kMaxElements, "the input has shape ", ShapeOf{inputs[0]});
      in[axis] = int(size);
    }
    Layer layer = sized(inputs[0].shape[0], in);
    auto has = [&](Input i) { return i < count && inputs[i].dtype; };
    auto check = [&](const unpool_port& port, const unpool_tensor& given, unpool_tensor wanted) {
      check_type(port, given, layer.dtype);
      check_shape(port, given, wanted);
    };
    const unpool_port* ports = entry_.info.inputs;
    const int from = layer.in_channels, to = layer.out_channels;
    check(ports[kXInput], inputs[kXInput], shaped(layer.samples, in, layer.stored_channels));
    check(ports[kWeights], inputs[kWeights],
          layer.transposed ? shaped(from, layer.kernel, to / layer.groups)
                           : shaped(to, layer.kernel, from / layer.groups));
    check(kY, y, shaped(layer.samples, layer.bordered(), to));
    require(
        has(kBias) == bool(layer.has_bias) && has(kCoefficients) == bool(layer.has_coefficients),
        "its inputs are not those that 'stage_input' names");
    if (layer.has_bias) check(ports[kBias], inputs[kBias], {nullptr, 0, 1, {to}});
    if (layer.has_coefficients)
      check_coefficients(ports[kCoefficients], inputs[kCoefficients], 1, to);
    require(has(kResidual) == bool(layer.has_residual),
            "'residual' and 'residual_stage' go together");
    require(
        has(kPostCoefficients) == bool(layer.has_post) && layer.has_coefficients >= layer.has_post,
        "'post_activation' and 'post_coefficients' go together, and with 'coefficients'");
    if (layer.has_post)
      check_coefficients(ports[kPostCoefficients], inputs[kPostCoefficients], 1, to);
    if (layer.has_residual) {
      check_type(ports[kResidual], inputs[kResidual], layer.dtype);
      require(
          inputs[kResidual].rank <= UNPOOL_MAX_RANK && elements(inputs[kResidual]) == elements(y),
          "'residual' must have as many elements as 'y', which has shape ", ShapeOf{y});
    }
    return layer;
  }

  const SlidingWindow window_;
  const Padding padding_;
  Padding phase_padding_;
  const Axes<int> blocks_;
  bool has_phase_pads_;
  Axes<int> output_padding_{};
  Layer layer_{};
  std::unique_ptr<cudnn::Runner> runner_;
};

}  // namespace

Definition convolution() {
  std::vector<unpool_attribute_info> attributes = SlidingWindow::attributes(
      {{"channels", UNPOOL_INT, "How many channels of `x` are used."},
       {"stored_channels", UNPOOL_INT, "How many it has. Default `channels`."},
       {"output_channels", UNPOOL_INT, "The channels of `y`."},
       {"groups", UNPOOL_INT, "The number of groups of channels. Default 1."},
       {"transposed", UNPOOL_INT, "1 makes it a transposed convolution. Default 0."},
       {"output_padding", UNPOOL_INTS, "As for `ConvTranspose`. Default 0."},
       {"float16", UNPOOL_INT, "1 if `x` is float16. Default 0."},
       {"stage_input", UNPOOL_INT,
        "What the first stage is given: 0 nothing (default), 1 `bias`, 2 `coefficients`."},
       {"residual_stage", UNPOOL_INT,
        "The stage that adds `residual`, which may have any shape: 1, 2, or 0 (default) if there "
        "is none."},
       {"post_activation", UNPOOL_INT, "Of the second stage. There is one only if this is given."},
       {"activation", UNPOOL_INT,
        "As for `FusedRemap`, but LeakyReLU's slopes must be at most 1, and ELU's alpha must be "
        "1."},
       {"pads", UNPOOL_INTS, "The border around the result: all beginnings, then all ends."},
       {"phase_pads", UNPOOL_INTS,
        "Takes the channels as the pixels of `blocks`, as a depth-to-space does, and overwrites "
        "this many of the outermost pixels with a pad of the others."},
       {"blocks", UNPOOL_INTS, "See `phase_pads`. Default 1."},
       kPadMode,
       {"tf32", UNPOOL_INT, "1 lets tensor cores round float32 factors to TF32. Default 0."},
       {"timed", UNPOOL_INT, "1 times cuDNN's engines at the first run. Default 0."},
       {"expected_batch", UNPOOL_INT, "See `expected_size`. Default 1."},
       {"expected_size", UNPOOL_INTS,
        "The spatial size of `x`, if it never changes. A timed node may then "
        "have cuDNN compile a kernel."}});
  attributes[2] = {"window_pads", UNPOOL_INTS, "The zeros around `x`, as `pads` of `Conv`."};
  auto create = [](const Entry& entry, const Attributes& given) -> std::unique_ptr<Node> {
    return std::make_unique<ConvolutionNode>(entry, given);
  };
  return {
      "Convolution",
      "Computes pad(post(stage(convolution(x, weights)))) with cuDNN, so only on a GPU. `x` and "
      "`weights` are channels last. `session` makes these nodes in memory; no file holds them.",
      {kX,
       {"weights", UNPOOL_VALUES, 0, 0},
       {"bias", UNPOOL_BIAS, 0, 1},
       {"coefficients", UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, 1},
       {"residual", UNPOOL_VALUES, 0, 1},
       {"post_coefficients", UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, 1}},
      {kY},
      attributes,
      stage_types(),
      nullptr,
      UNPOOL_SESSION,
      create};
}

}  // namespace unpool
