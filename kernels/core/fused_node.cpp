#include "core/fused_node.h"

#include <cstring>
#include <numeric>

#include "core/kernels.h"
#include "core/normalised_pass.h"
#include "core/tensor_checks.h"

namespace unpool {
namespace {

constexpr int kMaxChannels = 1 << 24;

int position_of(const std::vector<unpool_port>& ports, const char* name) {
  for (size_t i = 0; i < ports.size(); ++i)
    if (!std::strcmp(ports[i].name, name)) return int(i);
  return -1;
}

}  // namespace

// The tensors of one run, by the names of their ports.
class FusedNode::Operands {
 public:
  Operands(const FusedNode& node, const unpool_tensor* inputs, int input_count)
      : node_(node), inputs_(inputs), input_count_(input_count) {}

  // An absent input has the type 0.
  unpool_tensor input(const char* name) const {
    const int i = position_of(node_.entry_.definition.inputs, name);
    return i >= 0 && i < input_count_ ? inputs_[i] : unpool_tensor{};
  }

  int channel_axis(bool channels_last) const { return channels_last ? node_.spatial_rank_ + 1 : 1; }

  // The position in a shape of axis 0, 1 or 2, which must be among the spatial ones.
  int shape_index(int axis, bool channels_last) const {
    return axis - (3 - node_.spatial_rank_) + (channels_last ? 1 : 2);
  }

  Axes<int> size(const unpool_tensor& tensor, bool channels_last) const {
    Axes<int> size = kOnes;
    for (int axis = 3 - node_.spatial_rank_; axis < 3; ++axis) {
      const int64_t n = tensor.shape[shape_index(axis, channels_last)];
      require(n > 0 && n <= kMaxElements, "a spatial axis would have the size ", n);
      size[axis] = int(n);
    }
    return size;
  }

  unpool_tensor like_x(int64_t channels, const Axes<int>& size, bool channels_last) const {
    unpool_tensor tensor = inputs_[0];
    tensor.shape[channel_axis(channels_last)] = channels;
    for (int axis = 3 - node_.spatial_rank_; axis < 3; ++axis)
      tensor.shape[shape_index(axis, channels_last)] = size[axis];
    return tensor;
  }

  // Checks that a tensor has this size and at least `least` channels.
  View view(const char* name, const unpool_tensor& tensor, int least, const Axes<int>& size,
            bool channels_last) const {
    const int64_t channels = tensor.shape[channel_axis(channels_last)];
    const unpool_port port{name, UNPOOL_VALUES, 0, 0};
    check_type(port, tensor, inputs_[0].dtype);
    check_shape(port, tensor, like_x(std::max<int64_t>(channels, least), size, channels_last));
    const int block = node_.channel_block_;
    require(channels <= kMaxChannels, "'", name, "' has more than ", kMaxChannels, " channels");
    require(channels % block == 0, "the channels of '", name, "' are no multiple of ", block);
    const double lanes = channels_last ? channels : block;
    require(lanes * size[0] * size[1] * size[2] <= kMaxElements &&
                elements(tensor) <= kMaxTensorElements && tensor.shape[0] <= kMaxElements,
            "shape ", ShapeOf{tensor}, " is past the limit of ", kMaxElements,
            " elements from the first spatial axis on");
    return View::dense(tensor.data, int(channels), size,
                       channels_last ? View::kChannelsLast : block);
  }

  // The view of part `number` of the concatenation, from its first used channel on.
  View part(const char* name, int number, int channels, const Axes<int>& size) const {
    const int first = node_.first_channels_[number];
    const View whole = view(name, input(name), first + channels, size, node_.channels_last_);
    return advanced(whole, whole.start(0, first));
  }

  View advanced(View view, int64_t elements) const {
    if (view.data)
      view.data = static_cast<char*>(view.data) + elements * element_size(inputs_[0].dtype);
    return view;
  }

  Stage stage(const char* name, int channels, Activation activation) const {
    const unpool_tensor given = input(name);
    if (given.dtype)
      check_coefficients({name, UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, 1}, given, inputs_[0].shape[0],
                         channels);
    return stage_of(given, activation);
  }

 private:
  const FusedNode& node_;
  const unpool_tensor* inputs_;
  int input_count_;
};

FusedNode::FusedNode(const Entry& entry, const Attributes& attributes)
    : Node(entry),
      spatial_rank_(attributes.spatial_rank()),
      output_count_(1 + (attributes.flag("return_intermediate") || attributes.flag("return_y"))),
      channels_last_(attributes.flag("inner_axes")),
      transpose_(attributes.flag("transpose")),
      skip_first_(attributes.flag("skip_first")),
      has_crops_(attributes.has("crops")),
      norm_kind_(position_of(entry.definition.outputs, "means") == 0  ? Norm::kMeans
                 : position_of(entry.definition.outputs, "gate") == 0 ? Norm::kScales
                                                                      : Norm::kNormalises),
      channels_(attributes.integer("channels", 1, kMaxChannels)),
      skip_channels_(attributes.integer("skip_channels", 0, kMaxChannels)),
      extra_channels_(attributes.list("extra_channels", kMaxExtraParts, 1, kMaxChannels)),
      extra_activations_(
          attributes.list("extra_activations", kMaxExtraParts, kIdentity, kLastActivation)),
      first_channels_(attributes.list("first_channels", 2 + kMaxExtraParts, 0, kMaxChannels)),
      total_channels_(std::accumulate(extra_channels_.begin(), extra_channels_.end(),
                                      channels_ + skip_channels_)),
      output_channels_(attributes.integer("output_channels", total_channels_)),
      channel_block_(attributes.integer("channel_block", 1, 64)),
      activation_(activation_in(attributes, "activation")),
      skip_activation_(activation_in(attributes, "skip_activation")),
      post_activation_(activation_in(attributes, "post_activation")),
      resample_(Resample(attributes.integer("resample", kKeep, kLinear))),
      sampling_(attributes),
      coordinates_(Coordinates(attributes.integer("coordinates", kHalfPixel, kAsymmetric))),
      blocks_(attributes.per_axis("blocks", 1, kOnes)),
      crops_(attributes.pads(0, "crops")),
      residual_pads_(attributes.pads(0, "residual_pads")),
      padding_(attributes) {
  require(attributes.has("channels"), "attribute 'channels' is required");
  if (attributes.has("output_size")) output_size_ = attributes.per_axis("output_size", -1);
  if (position_of(entry.definition.inputs, "codes") >= 0) {
    resample_ = kUnpool;
    SlidingWindow::check_codes(window_.emplace(attributes, "window_pads").kernel);
    int covering = 1;
    for (int axis = 0; axis < 3; ++axis)
      covering *= ceil_div(window_->kernel[axis], window_->stride[axis]);
    require(covering <= kMaxCoveringWindows, "more than ", kMaxCoveringWindows, " windows overlap");
  }
  require(extra_channels_.empty() || skip_channels_, "'extra_channels' needs 'skip_channels'");
  const size_t parts = 1 + (skip_channels_ > 0) + extra_channels_.size();
  if (first_channels_.empty()) first_channels_.resize(parts);
  require(first_channels_.size() == parts, "'first_channels' needs ", parts, " values");
  if (extra_activations_.empty()) extra_activations_.resize(extra_channels_.size(), kIdentity);
  require(extra_activations_.size() == extra_channels_.size(),
          "'extra_activations' needs a value for each of 'extra_channels'");
  if (norm_kind_ != Norm::kNormalises)
    groups_ = channels_;
  else if (entry.info.outputs[0].role == UNPOOL_COEFFICIENTS || attributes.has("groups") ||
           attributes.has("epsilon"))
    read_norm(attributes);
  require(double(blocks_[0]) * blocks_[1] * blocks_[2] * channels_ <= kMaxChannels,
          "'blocks' is too large");
  auto are_whole_blocks = [&](const std::vector<int>& counts) {
    return std::all_of(counts.begin(), counts.end(),
                       [&](int n) { return n % channel_block_ == 0; });
  };
  require(channel_block_ == 1 ||
              (!channels_last_ && !transpose_ && resample_ != kUnpool &&
               are_whole_blocks({channels_, skip_channels_}) && are_whole_blocks(extra_channels_) &&
               are_whole_blocks(first_channels_)),
          "'channel_block' needs whole blocks of channels, channels first");
  for (int axis = 0; axis < 3; ++axis)
    require(output_count_ == 1 || std::min(padding_.pads.begin[axis], padding_.pads.end[axis]) >= 0,
            "a node with two outputs cannot crop");
}

void FusedNode::read_norm(const Attributes& attributes) {
  groups_ = attributes.integer("groups", 1);
  epsilon_ = attributes.real("epsilon");
  includes_stage_ = attributes.flag("include_stage");
  require(!includes_stage_ || !(activation_ || post_activation_ || skip_channels_),
          "'include_stage' goes with no activation and no 'skip'");
  require(total_channels_ % groups_ == 0, "the channels are no multiple of 'groups'");
  require(resample_ != kLinear && extra_channels_.empty(),
          "a norm goes with neither a linear resize nor 'extra_channels'");
  require(output_count_ == 1 || output_channels_ == total_channels_,
          "a norm with two outputs cannot append channels");
  for (int axis = 0; axis < 3; ++axis)
    require(std::min(padding_.pads.begin[axis], padding_.pads.end[axis]) >= 0,
            "a node with a norm cannot crop");
}

bool FusedNode::takes_size_input() const {
  return !output_size_ &&
         (resample_ == kUnpool ||
          ((resample_ == kNearest || resample_ == kLinear) && !sampling_.has_scales) ||
          (resample_ == kDepthToSpace && !has_crops_));
}

SizeRule FusedNode::resampled_size(int axis) const {
  if (resample_ == kDepthToSpace && !output_size_) return {blocks_[axis], -crops_.total(axis)};
  if (resample_ == kKeep) return {};
  if (!output_size_) return *sampling_.scaled_size(axis);
  return (*output_size_)[axis] < 0 ? SizeRule{} : SizeRule{0, (*output_size_)[axis]};
}

void FusedNode::rules(int output, int rank, int input_count, unpool_axis_rule* rules) const {
  require(output >= 0 && output < output_count_, "there is no output ", output);
  require(rank == spatial_rank_ + 2, "with ", spatial_rank_, " spatial axes the input needs rank ",
          spatial_rank_ + 2, ", not ", rank);
  rules[0] = {0, 0, 1, 0, 1};
  const unpool_port& port = entry_.info.outputs[output];
  if (port.role == UNPOOL_COEFFICIENTS) {
    rules[1] = {0, 0, 0, kCoefficientRows, 1};
    rules[2] = {0, 0, 0, output_channels_, 1};
    return;
  }
  const bool is_y = !std::strcmp(port.name, "y"), last = channels_last_ != (is_y && transpose_);
  const int size_input = position_of(entry_.definition.inputs, "size");
  require(!takes_size_input() || size_input < input_count,
          "needs the attribute 'output_size' or a size input");
  rules[last ? rank - 1 : 1] = {0, 0, 0, output_channels_, 1};
  for (int i = 0; i < spatial_rank_; ++i) {
    const int axis = 3 - spatial_rank_ + i;
    unpool_axis_rule& rule = rules[i + (last ? 1 : 2)];
    if (norm_kind_ == Norm::kMeans) {
      rule = {0, 0, 0, 1, 1};
    } else if (takes_size_input()) {
      rule = {size_input, i, 1, 0, 1};
    } else {
      const SizeRule size = resampled_size(axis);
      rule = {0, i + (channels_last_ ? 1 : 2), size.a, size.b, size.c};
    }
    if (is_y) rule.b += padding_.pads.total(axis) * rule.c;
  }
}

void FusedNode::check_inputs(const unpool_tensor* inputs, int count) const {
  require(count >= 1 && count <= entry_.info.input_count, "got ", count, " inputs; it takes 1 to ",
          entry_.info.input_count);
  unpool_axis_rule unused[UNPOOL_MAX_RANK];
  rules(0, inputs[0].rank, entry_.info.input_count, unused);
  check_first_input(inputs[0]);
  const unpool_tensor size = Operands(*this, inputs, count).input("size");
  require(bool(size.dtype) == takes_size_input(),
          size.dtype ? "its attributes leave no use for a size input"
                     : "needs the attribute 'output_size' or a size input");
  if (!size.dtype) return;
  check_type(kSize, size, 0);
  check_shape(kSize, size, {nullptr, 0, 1, {spatial_rank_}});
}

void FusedNode::plan_resampling(FusedJob& job, const Axes<int>& in,
                                const Axes<int>& resampled) const {
  job.resample = resample_;
  job.block = blocks_;
  job.crop = crops_.begin;
  for (int axis = 0; axis < 3; ++axis) {
    padding_.check(axis, resampled[axis]);
    job.border[axis] = padding_.along(axis, resampled[axis]);
    job.nearest[axis] = sampling_.along(axis, in[axis], resampled[axis]);
    job.linear[axis] =
        Linear::between(in[axis], resampled[axis], sampling_.ratios[axis], coordinates_);
    require(int64_t{in[axis]} * blocks_[axis] <= kMaxElements, "'blocks' is too large");
    require(resample_ != kDepthToSpace ||
                int64_t{in[axis]} * blocks_[axis] - crops_.begin[axis] >= resampled[axis],
            "depth to space cannot give an axis of size ", resampled[axis]);
    if (window_)
      window_->check_limit(
          axis, std::max<int64_t>(resampled[axis], int64_t{in[axis]} * window_->stride[axis]));
  }
  if (window_) job.windows = window_->over(resampled, in);
  if (resample_ != kDepthToSpace) return;
  const int phases = volume(blocks_), stored = job.x.view.channels;
  const int least = first_channels_[0] + channels_;
  require(stored % (phases * channel_block_) == 0 && stored / phases >= least, "'x' has ", stored,
          " channels, which are not ", phases, " phases of at least ", least);
  require(job.x.view.sample_step <= kMaxElements, "one sample is past the limit of ", kMaxElements,
          " elements");
  job.phase_step = job.x.view.start(0, stored / phases);
}

FusedJob FusedNode::plan(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                         Part (&extras)[kMaxExtraParts]) const {
  check_inputs(inputs, input_count);
  const Operands operands(*this, inputs, input_count);
  const unpool_tensor& x = inputs[0];
  const Axes<int> in = operands.size(x, channels_last_);
  const int channels = total_channels_;
  FusedJob job{x.dtype, int(x.shape[0])};
  job.output_channels = output_channels_;
  job.x = {operands.part("x", 0, channels_, in),
           operands.stage("coefficients", channels_, activation_), channels_,
           skip_first_ ? skip_channels_ : 0};
  job.post = operands.stage("post_coefficients", channels, post_activation_);

  const unpool_tensor size = operands.input("size");
  Axes<int> resampled = kOnes;
  for (int i = 0, axis = 3 - spatial_rank_; axis < 3; ++i, ++axis) {
    int64_t n;
    if (size.dtype) {
      require(size.data != nullptr, "the size input has no data");
      n = static_cast<const int64_t*>(size.data)[i];
    } else {
      const SizeRule rule = resampled_size(axis);
      n = evaluate({0, 0, rule.a, rule.b, rule.c}, in[axis]);
    }
    require(n > 0 && n <= kMaxElements && n + padding_.pads.total(axis) > 0,
            "the output would have a spatial axis of size ", n + padding_.pads.total(axis));
    resampled[axis] = int(n);
  }
  plan_resampling(job, in, resampled);
  const Axes<int> out = job.output_size();
  require(double(out[0]) * out[1] * out[2] <= kMaxElements, "the output is past the limit of ",
          kMaxElements, " elements from the first spatial axis on");

  if (resample_ == kUnpool) {
    const unpool_port& port = entry_.info.inputs[1];
    const unpool_tensor codes = operands.input("codes");
    check_type(port, codes, 0);
    check_shape(port, codes, codes_for(x, operands.channel_axis(channels_last_), port.dtype));
    job.codes = static_cast<const uint8_t*>(codes.data);
  }

  const unpool_tensor skip = operands.input("skip");
  require(bool(skip.dtype) == (skip_channels_ > 0), "'skip' and 'skip_channels' go together");
  if (skip.dtype)
    job.skip = {operands.part("skip", 1, skip_channels_, resampled),
                operands.stage("skip_coefficients", skip_channels_, skip_activation_),
                skip_channels_, skip_first_ ? 0 : channels_};

  job.extras = extras, job.extra_count = int(extra_channels_.size());
  for (int i = 0; i < kMaxExtraParts; ++i) {
    const ExtraPorts& ports = kExtraPorts[i];
    const unpool_tensor extra = operands.input(ports.values);
    require(bool(extra.dtype) == (i < job.extra_count), "'", ports.values,
            "' and its value in 'extra_channels' go together");
    if (!extra.dtype) continue;
    const int used = extra_channels_[i];
    extras[i] = {operands.part(ports.values, 2 + i, used, resampled),
                 operands.stage(ports.coefficients, used, Activation(extra_activations_[i])), used,
                 job.channels()};
    job.extra_channels += used;
  }

  job.residual_is_post = !operands.input("residual").dtype;
  require(job.residual_is_post || !(operands.input("post_residual").dtype || skip.dtype),
          "'residual' goes with neither 'post_residual' nor 'skip'");
  require(job.residual_is_post || resample_ != kLinear,
          "a linear resize takes 'post_residual', not 'residual'");
  const char* name = job.residual_is_post ? "post_residual" : "residual";
  if (const unpool_tensor residual = operands.input(name); residual.dtype) {
    Axes<int> stored;
    for (int axis = 0; axis < 3; ++axis)
      stored[axis] = int(std::min<int64_t>(resampled[axis] + residual_pads_.total(axis), INT_MAX));
    const View whole = operands.view(name, residual, 1, stored, channels_last_);
    job.residual = operands.advanced(whole, whole.offset(residual_pads_.begin));
  }

  job.norm.groups = groups_, job.norm.epsilon = epsilon_;
  for (int i = 0; i < output_count_; ++i) {
    const unpool_port& port = entry_.info.outputs[i];
    if (port.role == UNPOOL_COEFFICIENTS) {
      check_type(port, outputs[i], 0);
      check_shape(port, outputs[i], {nullptr, 0, 3, {x.shape[0], kCoefficientRows, channels}});
      job.norm = {outputs[i].data,
                  operands.stage("affine", channels, kIdentity),
                  includes_stage_ ? job.x.stage : Stage{},
                  groups_,
                  epsilon_,
                  norm_kind_};
      continue;
    }
    if (norm_kind_ == Norm::kMeans) {
      check_type(port, outputs[i], x.dtype);
      check_shape(port, outputs[i], operands.like_x(channels, kOnes, channels_last_));
      job.norm.result = outputs[i].data, job.norm.kind = norm_kind_;
      continue;
    }
    const bool is_y = !std::strcmp(port.name, "y"), last = channels_last_ != (is_y && transpose_);
    check_shape(port, outputs[i], operands.like_x(output_channels_, is_y ? out : resampled, last));
    (is_y ? job.y : job.intermediate) =
        operands.view(port.name, outputs[i], 0, is_y ? out : resampled, last);
  }

  job.merge_rows();
  return job;
}

size_t FusedNode::workspace(const unpool_tensor* inputs, int input_count,
                            const unpool_tensor* outputs) const {
  Part extras[kMaxExtraParts];
  const FusedJob job = plan(inputs, input_count, outputs, extras);
  if (!groups_) return 0;
  return applies_norm() ? normalised_pass_workspace(job)
                        : cuda::statistics_workspace(job.samples, job.channels());
}

void FusedNode::run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                    const unpool_context& context) const {
  Part extras[kMaxExtraParts];
  const FusedJob job = plan(inputs, input_count, outputs, extras);
  check_memory(inputs, input_count, outputs, context);
  require(!context.stored_channels_last, "takes tensors only as their shapes describe them");
  require(!context.cuda || channel_block_ == 1, "'channel_block' is only for the CPU");
  require(!context.cuda || !groups_ || context.workspace, "needs a workspace on the GPU");
  if (job.samples == 0) return;
  const Device device{context, nullptr, 0};
  if (applies_norm()) return run_normalised_pass(job, device);
  UNPOOL_LAUNCH(device, fused_pass, job)
}

}  // namespace unpool
