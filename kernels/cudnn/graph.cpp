#include "cudnn/graph.h"

namespace unpool::cudnn {
namespace {

// The numbers by which cuDNN knows the tensors. Those that are never stored come after them.
enum Id {
  kXId = 1,
  kWeightsId,
  kYId,
  kResidualId,
  kRowIds,  // one for each row of the coefficients; a bias is the row of shifts
  kPostRowIds = kRowIds + kCoefficientRows,
  kFirstVirtualId = kPostRowIds + kCoefficientRows
};

bool uses_slope(Activation activation) {
  return activation == kLeakyRelu || activation == kCappedRelu;
}

class GraphWriter {
 public:
  GraphWriter(const Layer& layer, Form form)
      : layer_(layer),
        is_inside_(form != Form::kSeparate),
        is_compiled_(form == Form::kCompiled),
        out_(is_inside_ ? layer.bordered() : layer.out),
        type_(layer.dtype == UNPOOL_FLOAT16 ? kFloat16 : kFloat32) {}

  std::vector<Descriptor> operations() {
    const bool has_stage = is_inside_ && layer_.has_stage();
    // The heuristics name the compiler only for a graph that no precompiled engine knows.
    const bool adds_copy = is_compiled_ && !layer_.has_coefficients;
    Descriptor value = convolve(result(!has_stage && !adds_copy));
    if (has_stage)
      value = stage(value, kRowIds, layer_.has_residual && !layer_.residual_is_post,
                    layer_.activation, !layer_.has_post && !adds_copy);
    if (has_stage && layer_.has_post)
      stage(value, kPostRowIds, layer_.residual_is_post, layer_.post_activation, true);
    if (adds_copy) step(kCopyStep, {value}, result(true));
    return operations_;
  }

 private:
  // cuDNN has no 1D form, so there are at least two.
  std::vector<int64_t> spatial(const Axes<int>& values) const {
    return {values.axis + (layer_.spatial_rank == 3 ? 0 : 1), values.axis + 3};
  }

  Descriptor tensor(int id, int type, int count, int channels, const Axes<int>& size) const {
    std::vector<int64_t> shape = spatial(size);
    shape.insert(shape.begin(), {count, channels});
    std::vector<int64_t> strides(shape.size(), 1);
    int64_t step = id == kXId ? layer_.stored_channels : channels;
    for (size_t axis = shape.size() - 1; axis > 1; step *= shape[axis--]) strides[axis] = step;
    strides[0] = step;
    return Descriptor(kTensor)
        .set(kTensorId, {id})
        .set(kElementType, {type})
        .set(kShape, shape)
        .set(kStrides, strides)
        .set(kAlignment, {layer_.alignment})
        .set(kIsVirtual, {id >= kFirstVirtualId})
        .finish();
  }

  Descriptor like_y(int id, int type) const {
    return tensor(id, type, layer_.samples, layer_.out_channels, out_);
  }
  Descriptor result(bool is_y) { return is_y ? like_y(kYId, type_) : like_y(next_id_++, kFloat32); }
  Descriptor per_channel(int id) const {
    return tensor(id, layer_.has_bias ? type_ : kFloat32, 1, layer_.out_channels, kOnes);
  }

  Descriptor geometry() const {
    Pads pads = layer_.pads;
    for (int axis = 0; axis < 3; ++axis) {
      const int stride = layer_.stride[axis];
      if (is_inside_) {
        pads.begin[axis] += layer_.border.begin[axis] * stride;
        pads.end[axis] += layer_.border.end[axis] * stride;
      }
      // More engines take equal pads, so the end gets the beginning's where that changes nothing.
      const int larger = (layer_.transposed ? out_ : layer_.in)[axis];
      const int smaller = (layer_.transposed ? layer_.in : out_)[axis];
      const int64_t room = larger + int64_t{2} * pads.begin[axis] -
                           int64_t{layer_.kernel[axis] - 1} * layer_.dilation[axis] - 1;
      if (room >= 0 && room / stride + 1 == smaller) pads.end[axis] = pads.begin[axis];
    }
    return Descriptor(kGeometry)
        .set(kSumPrecision, {kFloat32})
        .set(kConvolutionMode, {kCrossCorrelation})
        .set(kSpatialRank, {std::max(layer_.spatial_rank, 2)})
        .set(kDilations, spatial(layer_.dilation))
        .set(kSteps, spatial(layer_.stride))
        .set(kBeginPads, spatial(pads.begin))
        .set(kEndPads, spatial(pads.end))
        .finish();
  }

  // A transposed convolution is the gradient of the convolution from y to x.
  Descriptor convolve(const Descriptor& y) {
    const bool back = layer_.transposed;
    const int in = layer_.in_channels, out = layer_.out_channels;
    const Descriptor x = tensor(kXId, type_, layer_.samples, in, layer_.in);
    const Descriptor weights = tensor(kWeightsId, type_, back ? in : out,
                                      (back ? out : in) / layer_.groups, layer_.kernel);
    const int first = back ? kBackwardFields : kForwardFields;
    auto descriptor = [&](int i) { return Descriptors{first + i, kDescriptorType}; };
    operations_.push_back(Descriptor(back ? kBackward : kForward)
                              .set(Field<float>{first, kFloatType}, {1.0f})
                              .set(Field<float>{first + 1, kFloatType}, {0.0f})
                              .set(descriptor(2), {geometry()})
                              .set(descriptor(3), {weights})
                              .set(descriptor(4), {back ? y : x})
                              .set(descriptor(5), {back ? x : y})
                              .finish());
    return y;
  }

  Descriptor step(Value mode, const std::vector<Descriptor>& inputs, const Descriptor& output) {
    Descriptor what = Descriptor(kPointwise).set(kStepMode, {mode}).set(kStepPrecision, {kFloat32});
    if (mode == kReluStep) what.set(kStepNans, {kPropagateNan});
    Descriptor operation = Descriptor(kPointwiseOperation).set(kStep, {what.finish()});
    const Descriptors ports[] = {kStepX, kStepB, kStepMask};
    for (size_t i = 0; i < inputs.size(); ++i) operation.set(ports[i], {inputs[i]});
    operations_.push_back(operation.set(kStepY, {output}).finish());
    return output;
  }

  // cuDNN's precompiled engines know only this order: the residual, then the bias.
  Descriptor stage(Descriptor value, Id rows, bool adds_residual, Activation activation,
                   bool is_last) {
    if (layer_.has_coefficients)
      value = step(kMultiply, {value, per_channel(rows + kScale)}, result(false));
    if (adds_residual) value = step(kAdd, {value, like_y(kResidualId, type_)}, result(false));
    value = step(kAdd, {value, per_channel(rows + kShift)}, result(is_last && !activation));
    return activation ? activate(value, activation, rows + kSlope, result(is_last)) : value;
  }

  Descriptor activate(const Descriptor& x, Activation activation, int slope_id,
                      const Descriptor& y) {
    if (activation == kRelu) return step(kReluStep, {x}, y);
    if (activation == kElu) return step(kEluStep, {x}, y);
    if (activation == kSilu) return step(kSiluStep, {x}, y);
    const Descriptor slope = per_channel(slope_id);
    if (activation == kLeakyRelu)
      return step(kMaximum, {step(kMultiply, {x, slope}, result(false)), x}, y);
    // A capped ReLU. A minimum would turn NaN into the cap.
    const Descriptor positive = step(kReluStep, {x}, result(false));
    const Descriptor is_over = step(kGreater, {positive, slope}, like_y(next_id_++, kBoolean));
    return step(kSelect, {slope, positive, is_over}, y);
  }

  const Layer& layer_;
  const bool is_inside_, is_compiled_;
  const Axes<int> out_;
  const int type_;
  int next_id_ = kFirstVirtualId;
  std::vector<Descriptor> operations_;
};

}  // namespace

bool fits_inside(const Layer& layer) {
  if (layer.transposed) return false;
  if (!layer.has_stage()) return true;
  if (layer.has_bias) return layer.activation <= kRelu;
  auto is_known = [](Activation kind) { return kind <= kSilu || kind == kCappedRelu; };
  const bool rows_are_aligned = layer.out_channels * sizeof(float) % layer.alignment == 0;
  return layer.has_coefficients && is_known(layer.activation) && is_known(layer.post_activation) &&
         rows_are_aligned;
}

Descriptor describe(const Layer& layer, Form form, const Handle& handle) {
  return Descriptor(kGraph)
      .set(kGraphHandle, {handle.get()})
      .set(kOperations, GraphWriter(layer, form).operations())
      .finish();
}

Descriptor addresses(const Layer& layer, Form form, const ConvolutionOperands& operands,
                     void* workspace) {
  std::vector<int64_t> ids = {kXId, kWeightsId, kYId};
  std::vector<void*> places = {operands.x, operands.weights, operands.y};
  auto add = [&](int id, void* place) { ids.push_back(id), places.push_back(place); };
  auto add_rows = [&](Id first, void* rows, Activation activation) {
    for (int row = 0; row < (uses_slope(activation) ? kCoefficientRows : kSlope); ++row)
      add(first + row, static_cast<float*>(rows) + row * layer.out_channels);
  };
  if (form != Form::kSeparate) {
    if (layer.has_residual) add(kResidualId, operands.residual);
    if (layer.has_bias) add(kRowIds + kShift, operands.bias);
    if (layer.has_coefficients) add_rows(kRowIds, operands.coefficients, layer.activation);
    if (layer.has_post) add_rows(kPostRowIds, operands.post_coefficients, layer.post_activation);
  }
  return Descriptor(kPointers)
      .set(kIds, ids)
      .set(kAddresses, places)
      .set(kWorkspace, {workspace})
      .finish();
}

}  // namespace unpool::cudnn
