// The operators that do all the work between two convolutions in one pass.
#include "core/fused_node.h"

namespace unpool {
namespace {

using AttributeList = std::vector<unpool_attribute_info>;

constexpr unpool_port values(const char* name) { return {name, UNPOOL_VALUES, 0, 1}; }
constexpr unpool_port coefficients(const char* name, bool optional = true) {
  return {name, UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, optional};
}

const AttributeList kStages = {
    {"channels", UNPOOL_INT,
     "How many channels of `x` are used; any others are ignored. Required."},
    kActivation,
    {"skip_channels", UNPOOL_INT, "How many channels of `skip` are used. Default 0."},
    {"skip_first", UNPOOL_INT, "1 puts the channels of `skip` before those of `x`. Default 0."},
    {"skip_activation", UNPOOL_INT, "Of the stage on `skip`; numbered as `activation`."},
    {"post_activation", UNPOOL_INT, "Of the stage after the concatenation; numbered likewise."},
    {"residual_pads", UNPOOL_INTS,
     "A border of the residual that is ignored: all beginnings, then all ends. Default 0."},
    kOutputSize};

const AttributeList kResampling = {
    {"first_channels", UNPOOL_INTS,
     "The first channel that is used of `x`, of `skip` and of each extra part. Default 0."},
    {"resample", UNPOOL_INT,
     "0 none (default), 1 as `NearestUpsample`, 2 depth to space, 3 linear. A linear resize comes "
     "after the stage on `x`, and only `FusedRemap` has it."},
    kScales,
    kScaleDivisors,
    kRatios,
    kExact,
    {"blocks", UNPOOL_INTS,
     "Depth to space: the factor per axis. The channels of `x` are [phases..., channels]."},
    {"crops", UNPOOL_INTS,
     "Depth to space: what is cut off, all beginnings, then all ends. Without it a size must be "
     "given, to which the ends are cut."},
    {"channel_block", UNPOOL_INT,
     "CPU only: tensors of shape [N, C, spatial...] are stored as [N, C / block, spatial..., "
     "block]. Default 1."}};

const AttributeList kOutput = {
    kBorderPads,
    kPadMode,
    {"output_channels", UNPOOL_INT, "Appends channels of zeros up to this number."},
    {"transpose", UNPOOL_INT,
     "1 writes `y` channels last if the inputs are channels first, and the reverse. Default 0."},
    {"return_intermediate", UNPOOL_INT,
     "1 adds the output `intermediate`: the result of the concatenation. Default 0."}};

const AttributeList kNorm = {
    {"groups", UNPOOL_INT,
     "The norm's groups of channels: as many as there are channels for an instance norm. Default "
     "1."},
    {"epsilon", UNPOOL_FLOATS,
     "One value, which the norm adds to the variance. A norm requires it."}};

const AttributeList kRemapOnly = {
    {"coordinates", UNPOOL_INT,
     "Of a linear resize, as in ONNX's `Resize`: 0 `half_pixel` (default), 1 `pytorch_half_pixel`, "
     "2 `align_corners`, 3 `asymmetric`."},
    {"extra_channels", UNPOOL_INTS,
     "How many channels of `extra1`, `extra2`... are used. They follow `x` and `skip`."},
    {"extra_activations", UNPOOL_INTS,
     "One for each of those; numbered as `activation`. Default 0."}};

Definition fused(const char* name, const char* doc, std::vector<unpool_port> inputs,
                 std::vector<unpool_port> outputs, std::vector<AttributeList> lists) {
  AttributeList attributes;
  for (const AttributeList& list : lists)
    attributes.insert(attributes.end(), list.begin(), list.end());
  auto create = [](const Entry& entry, const Attributes& given) -> std::unique_ptr<Node> {
    return std::make_unique<FusedNode>(entry, given);
  };
  return {name, doc, inputs, outputs, attributes, stage_types(), nullptr, UNPOOL_FUSED, create};
}

std::vector<unpool_port> remap_inputs() {
  return {kX,
          kSize,
          coefficients("coefficients"),
          values("residual"),
          values("skip"),
          coefficients("skip_coefficients"),
          coefficients("post_coefficients"),
          values("post_residual")};
}

}  // namespace

Definition fused_remap() {
  std::vector<unpool_port> inputs = remap_inputs();
  for (const ExtraPorts& extra : kExtraPorts)
    inputs.insert(inputs.end(), {values(extra.values), coefficients(extra.coefficients)});
  return fused(
      "FusedRemap",
      "Computes pad(post(norm(concat(stage(resample(x)), stage(skip), stage(extra1)...)))); each "
      "step is optional. There is a norm if `epsilon` is given.",
      inputs, {kY, values("intermediate")}, {kStages, kResampling, kOutput, kNorm, kRemapOnly});
}

Definition fused_unpool() {
  std::vector<unpool_port> inputs = remap_inputs();
  inputs.erase(inputs.begin() + 3);  // the stage on x comes before the unpool, and has no residual
  inputs.insert(inputs.begin() + 1, {"codes", UNPOOL_CODES, UNPOOL_INT64, 0});
  AttributeList window = SlidingWindow::attributes({});
  window.erase(window.begin() + 2, window.end());
  window.push_back({"window_pads", UNPOOL_INTS, "The pool's `pads`. Default 0."});
  return fused(
      "FusedUnpool",
      "Computes pad(post(concat(unpool(stage(x)), stage(skip)))), from the codes of a pool "
      "without dilation.",
      inputs, {kY, values("intermediate")}, {window, kStages, kOutput});
}

Definition channel_means() {
  return fused(
      "ChannelMeans",
      "The mean of each plane of stage(x), as a tensor whose spatial axes have the size 1. An "
      "infinity in a plane can make it NaN.",
      {kX, coefficients("coefficients")}, {{"means", UNPOOL_VALUES, 0, 0}},
      {{kStages.front(), kActivation}});
}

Definition gate_coefficients() {
  return fused(
      "GateCoefficients",
      "The coefficients that multiply each channel of each sample by the `ChannelMeans` of "
      "stage(x), and then apply `affine`. `x` is a gate, usually with one position.",
      {kX, coefficients("coefficients"), coefficients("affine")}, {coefficients("gate", false)},
      {{kStages.front(), kActivation}});
}

Definition norm_coefficients() {
  std::vector<unpool_port> inputs = remap_inputs();
  inputs.push_back(coefficients("affine"));
  return fused(
      "NormCoefficients",
      "The coefficients that normalise y, the result of `FusedRemap` without a norm or a pad, per "
      "sample and "
      "group of channels. `affine` holds the norm's weight and bias, and a slope that is passed "
      "on.",
      inputs, {coefficients("norm", false), values("y")},
      {kNorm,
       {{"include_stage", UNPOOL_INT,
         "1 gives coefficients for `x` itself, which include `coefficients`. Default 0."},
        {"return_y", UNPOOL_INT, "1 adds the output `y`. Default 0."}},
       kStages,
       kResampling});
}

}  // namespace unpool
