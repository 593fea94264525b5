// Adds a part to a concatenation in place, where there is room for it.
#include "core/kernels.h"
#include "core/node.h"
#include "core/tensor_checks.h"

namespace unpool {
namespace {

enum Input { kWhole, kPart, kCoefficients, kInputCount };

class WriteChannelsNode final : public Node {
 public:
  WriteChannelsNode(const Entry& entry, const Attributes& given)
      : Node(entry),
        rank_(given.spatial_rank() + 2),
        first_channel_(given.integer("first_channel", 0)),
        activation_(activation_in(given, "activation")) {
    require(given.flag("inner_axes"), "takes only channels-last tensors");
  }

  int output_count() const override { return 1; }

  void rules(int output, int rank, int, unpool_axis_rule* rules) const override {
    require(output == 0, "there is no output ", output);
    require(rank == rank_, "the input needs rank ", rank_, ", not ", rank);
    for (int axis = 0; axis < rank; ++axis) rules[axis] = {kWhole, axis, 1, 0, 1};
  }

  size_t workspace(const unpool_tensor* inputs, int count,
                   const unpool_tensor* outputs) const override {
    check_inputs(inputs, count);
    const unpool_port* ports = entry_.info.inputs;
    const unpool_tensor &x = inputs[kWhole], &part = inputs[kPart];
    unpool_tensor wanted = x;
    const int64_t channels = wanted.shape[rank_ - 1] = part.shape[rank_ - 1];
    check_type(ports[kPart], part, x.dtype), check_shape(ports[kPart], part, wanted);
    check_type(kY, outputs[0], x.dtype), check_shape(kY, outputs[0], x);
    require(channels > 0 && channels <= x.shape[rank_ - 1] - first_channel_,
            "'x' has no room for the channels of 'part'");
    require(x.shape[0] <= kMaxElements && product(x.shape + 1, x.shape + rank_) <= kMaxElements,
            "one sample is past the limit of ", kMaxElements, " elements");
    if (count > kCoefficients && inputs[kCoefficients].dtype)
      check_coefficients(ports[kCoefficients], inputs[kCoefficients], x.shape[0], channels);
    return 0;
  }

  void run(const unpool_tensor* inputs, int count, const unpool_tensor* outputs,
           const unpool_context& context) const override {
    workspace(inputs, count, outputs);
    check_memory(inputs, count, outputs, context);
    require(!context.stored_channels_last, "takes tensors only as their shapes describe them");
    const unpool_tensor& y = outputs[0];
    if (elements(y) == 0) return;
    const Device device{context, nullptr, 0};
    if (y.data != inputs[kWhole].data) write(inputs[kWhole], {}, y, 0, device);
    const unpool_tensor rows = count > kCoefficients ? inputs[kCoefficients] : unpool_tensor{};
    write(inputs[kPart], stage_of(rows, activation_), y, first_channel_, device);
  }

 private:
  void check_inputs(const unpool_tensor* inputs, int count) const override {
    require(count > kPart && count <= kInputCount, "got ", count, " inputs; it takes 2 or 3");
    require(inputs[kWhole].rank == rank_, "the input needs rank ", rank_, ", not ",
            inputs[kWhole].rank);
    check_first_input(inputs[kWhole]);
  }

  void write(const unpool_tensor& part, const Stage& stage, const unpool_tensor& y, int first,
             const Device& device) const {
    const int positions = int(product(y.shape + 1, y.shape + rank_ - 1));
    const int channels = int(part.shape[rank_ - 1]);
    auto view = [&](const unpool_tensor& tensor) {
      return View::dense(tensor.data, int(tensor.shape[rank_ - 1]), {{1, 1, positions}},
                         View::kChannelsLast);
    };
    FusedJob job{y.dtype, int(y.shape[0]), {view(part), stage, channels, 0}};
    job.y = view(y);
    job.y.data = static_cast<char*>(y.data) + first * element_size(y.dtype);
    job.output_channels = channels;
    job.border = {{{0, 0, 1}, {0, 0, 1}, {positions - 1, 0, positions}}};
    UNPOOL_LAUNCH(device, fused_pass, job)
  }

  const int rank_, first_channel_;
  const Activation activation_;
};

}  // namespace

Definition write_channels() {
  auto create = [](const Entry& entry, const Attributes& given) -> std::unique_ptr<Node> {
    return std::make_unique<WriteChannelsNode>(entry, given);
  };
  return {
      "WriteChannels",
      "Gives `x` with stage(part) in place of some channels. It overwrites `x`, so no other node "
      "may read those channels. `session` makes these nodes in memory; no file holds them.",
      {kX, {"part", UNPOOL_VALUES, 0, 0}, {"coefficients", UNPOOL_COEFFICIENTS, UNPOOL_FLOAT32, 1}},
      {kY},
      {{"first_channel", UNPOOL_INT, "Where the part begins in `x`. Default 0."}, kActivation},
      stage_types(),
      nullptr,
      UNPOOL_SESSION,
      create,
      true};
}

}  // namespace unpool
