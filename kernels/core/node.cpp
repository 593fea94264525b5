#include "core/node.h"

#include <algorithm>
#include <cstring>

#include "cuda/runtime.h"

namespace unpool {
namespace {

constexpr int kCodesPerWord = 4;
constexpr int64_t kMaxTensorElements = int64_t{1} << 48;

struct ShapeOf {
  const unpool_tensor& tensor;
  friend std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
    out << "[";
    for (int i = 0; i < std::min(shape.tensor.rank, UNPOOL_MAX_RANK); ++i)
      out << (i ? ", " : "") << shape.tensor.shape[i];
    return out << "]";
  }
};

const char* type_name(int dtype) {
  static const char* const names[] = {"undefined",  "float32", "uint8",  "int8",   "uint16",
                                      "int16",      "int32",   "int64",  "string", "bool",
                                      "float16",    "float64", "uint32", "uint64", "complex64",
                                      "complex128", "bfloat16"};
  return dtype >= 0 && dtype < int(std::size(names)) ? names[dtype] : "an unknown type";
}

// Saturates just past kMaxTensorElements.
int64_t product(const int64_t* begin, const int64_t* end) {
  __int128 result = 1;
  for (; begin < end; ++begin) result = std::min<__int128>(result * *begin, kMaxTensorElements + 1);
  return int64_t(result);
}

int64_t elements(const unpool_tensor& t) { return product(t.shape, t.shape + t.rank); }

void check_type(const unpool_port& port, const unpool_tensor& tensor, int value_type) {
  int wanted = port.dtype ? port.dtype : value_type;
  require(tensor.dtype == wanted, "'", port.name, "' must be ", type_name(wanted), ", not ",
          type_name(tensor.dtype));
}

void check_shape(const unpool_port& port, const unpool_tensor& given, const unpool_tensor& wanted) {
  require(
      given.rank == wanted.rank && std::equal(given.shape, given.shape + given.rank, wanted.shape),
      "'", port.name, "' must have shape ", ShapeOf{wanted}, ", not ", ShapeOf{given});
}

void check_data(const unpool_port& port, const unpool_tensor& tensor) {
  if (port.role == UNPOOL_SIZE || elements(tensor) == 0) return;
  require(tensor.data && uintptr_t(tensor.data) % element_size(tensor.dtype) == 0, "the data of '",
          port.name, "' is null or not aligned to its element size");
}

void zero(void* data, int64_t bytes, const unpool_context& context) {
  if (bytes == 0) return;
  if (!context.cuda) {
    std::memset(data, 0, bytes);
  } else if constexpr (kHasCuda) {
    cuda::zero(data, bytes, context.stream);
  }
}

char* advance(void* data, int64_t bytes) {
  return data ? static_cast<char*>(data) + bytes : nullptr;
}

}  // namespace

int64_t evaluate(const unpool_axis_rule& rule, int64_t n) {
  __int128 top = __int128{rule.a} * n + rule.b;
  if (rule.c > 1) top = (top - (top < 0 ? rule.c - 1 : 0)) / rule.c;
  return int64_t(std::clamp<__int128>(top, INT64_MIN, INT64_MAX));
}

Node::Node(const Entry& entry, const Attributes& attributes)
    : entry_(entry),
      op_(entry.definition.create(attributes)),
      spatial_rank_(attributes.spatial_rank()),
      inner_axes_(attributes.flag("inner_axes")),
      relu_(attributes.flag("relu")) {
  const unpool_port& last = entry.definition.outputs.back();
  output_count_ = entry.info.output_count - (last.optional && !attributes.flag("return_indices"));
  compact_ = last.role == UNPOOL_CODES || input_with(UNPOOL_CODES) >= 0;
  if (attributes.has("output_size")) output_size_ = attributes.per_axis("output_size", -1);
  if (compact_) {
    Axes<int> kernel = attributes.per_axis("kernel_shape", 1);
    require(double(kernel[0]) * kernel[1] * kernel[2] <= 256,
            "a code cannot number the taps of a window that has more than 256");
  }
}

int Node::input_with(unpool_role role) const {
  for (int i = 0; i < entry_.info.input_count; ++i)
    if (entry_.info.inputs[i].role == role) return i;
  return -1;
}

int Node::first_spatial(int rank) const {
  int least = spatial_rank_ + inner_axes_;
  require(rank >= least && rank <= UNPOOL_MAX_RANK, "with ", spatial_rank_,
          " spatial axes the input needs rank ", least, " to ", UNPOOL_MAX_RANK, ", not ", rank);
  return rank - least;
}

int Node::channel_axis(int rank) const {
  int axis = inner_axes_ ? rank - 1 : first_spatial(rank) - 1;
  require(axis >= 0, "the input needs a channel axis");
  return axis;
}

void Node::check_input_count(int count) const {
  int most = entry_.info.input_count, least = most - entry_.info.inputs[most - 1].optional;
  require(count >= least && count <= most, "got ", count, " inputs; it takes ", least,
          most > least ? " and an optional size" : "");
}

void Node::rules(int output, int rank, int input_count, unpool_axis_rule* rules) const {
  require(output >= 0 && output < output_count_, "there is no output ", output);
  check_input_count(input_count);
  int first = first_spatial(rank), size_input = input_with(UNPOOL_SIZE);
  bool sized = size_input >= 0 && size_input < input_count;
  require(!(sized && output_size_), "give either 'output_size' or a size input, not both");
  for (int i = 0; i < rank; ++i) rules[i] = {0, i, 1, 0, 1};
  for (int i = 0; i < spatial_rank_; ++i) {
    int axis = 3 - spatial_rank_ + i;
    unpool_axis_rule& rule = rules[first + i];
    if (sized) {
      rule = {size_input, i, 1, 0, 1};
    } else if (output_size_) {
      if ((*output_size_)[axis] >= 0) rule = {0, first + i, 0, (*output_size_)[axis], 1};
    } else {
      std::optional<SizeRule> size = op_->default_size(axis);
      require(size.has_value(), "needs the attribute 'output_size' or a size input");
      rule = {input_with(size->source), first + i, size->a, size->b, size->c};
    }
    rule.b += op_->margin(axis) * rule.c;
  }
  if (entry_.info.outputs[output].role == UNPOOL_CODES) {
    int axis = channel_axis(rank);
    rules[axis] = {0, axis, 1, kCodesPerWord - 1, kCodesPerWord};
  }
}

void Node::check_inputs(const unpool_tensor* inputs, int count) const {
  check_input_count(count);
  const unpool_tensor& x = inputs[0];
  const auto& types = entry_.definition.dtypes;
  require(std::find(types.begin(), types.end(), x.dtype) != types.end(), "does not take ",
          type_name(x.dtype));
  first_spatial(x.rank);
  require(*std::min_element(x.shape, x.shape + x.rank) >= 0, "the input has shape ", ShapeOf{x});
  for (int i = 1; i < count; ++i) {
    const unpool_port& port = entry_.info.inputs[i];
    check_type(port, inputs[i], x.dtype);
    if (port.role == UNPOOL_SIZE)
      check_shape(port, inputs[i], {nullptr, 0, 1, {spatial_rank_}});
    else if (port.role == UNPOOL_BIAS)
      check_shape(port, inputs[i], {nullptr, 0, 1, {x.shape[channel_axis(x.rank)]}});
    else
      require(inputs[i].rank == x.rank, "'", port.name, "' must have rank ", x.rank, ", not ",
              inputs[i].rank);
  }
}

void Node::check_like(const unpool_port& port, const unpool_tensor& tensor,
                      const unpool_tensor& pooled) const {
  unpool_tensor wanted = pooled;
  if (port.role == UNPOOL_CODES) {
    int64_t& channels = wanted.shape[channel_axis(wanted.rank)];
    channels = ceil_div<int64_t>(channels, kCodesPerWord);
  }
  check_type(port, tensor, pooled.dtype);
  check_shape(port, tensor, wanted);
}

Node::Layout Node::check(const unpool_tensor* inputs, int input_count,
                         const unpool_tensor* outputs) const {
  const unpool_tensor &x = inputs[0], &y = outputs[0];
  int first = first_spatial(x.rank), last = first + spatial_rank_;
  Layout layout{product(x.shape, x.shape + first), product(x.shape + last, x.shape + x.rank), kOnes,
                kOnes};
  unpool_tensor wanted = x;
  std::copy(y.shape + first, y.shape + last, wanted.shape + first);
  if (input_with(UNPOOL_SIZE) < 0) {
    unpool_axis_rule rule[UNPOOL_MAX_RANK];
    rules(0, x.rank, input_count, rule);
    for (int i = first; i < last; ++i)
      wanted.shape[i] = evaluate(rule[i], inputs[rule[i].input].shape[i]);
  }
  check_like(entry_.info.outputs[0], y, wanted);

  for (int i = first; i < last; ++i) {
    for (int64_t size : {x.shape[i], y.shape[i]})
      require(size >= -kMaxElements && size <= kMaxElements, "a spatial axis of size ", size,
              " is past the limit of ", kMaxElements);
    int axis = 3 - last + i;
    op_->check(axis, layout.in[axis] = int(x.shape[i]), layout.out[axis] = int(y.shape[i]));
    require(y.shape[i] >= 0, "the output would have shape ", ShapeOf{y});
  }
  for (const unpool_tensor* t : {&x, &y}) {
    require(product(t->shape + first, t->shape + last) <= kMaxElements &&
                product(t->shape + first, t->shape + t->rank) <= kMaxElements,
            "shape ", ShapeOf{*t}, " is past the limit of ", kMaxElements,
            " elements from the first spatial axis on");
    require(elements(*t) <= kMaxTensorElements, "shape ", ShapeOf{*t},
            " is past the limit of 2^48 elements");
  }

  if (output_count_ > 1) check_like(entry_.info.outputs[1], outputs[1], y);
  if (int i = input_with(compact_ ? UNPOOL_CODES : UNPOOL_INDICES); i >= 0) {
    std::optional<SizeRule> size = op_->default_size(2);
    check_like(entry_.info.inputs[i], inputs[i], size && size->source == UNPOOL_INDICES ? y : x);
  }
  return layout;
}

void Node::infer(const unpool_tensor* inputs, int input_count, unpool_tensor* outputs) const {
  check_inputs(inputs, input_count);
  for (int o = 0; o < output_count_; ++o) {
    unpool_axis_rule rule[UNPOOL_MAX_RANK];
    rules(o, inputs[0].rank, input_count, rule);
    int dtype = entry_.info.outputs[o].dtype;
    outputs[o] = {nullptr, dtype ? dtype : inputs[0].dtype, inputs[0].rank, {}};
    for (int i = 0; i < inputs[0].rank; ++i) {
      const unpool_tensor& source = inputs[rule[i].input];
      bool is_size = entry_.info.inputs[rule[i].input].role == UNPOOL_SIZE;
      auto* values = is_size ? static_cast<const int64_t*>(source.data) : source.shape;
      require(values != nullptr, "the size input has no data");
      outputs[o].shape[i] = evaluate(rule[i], values[rule[i].axis]);
    }
  }
  check(inputs, input_count, outputs);
}

size_t Node::workspace(const unpool_tensor* inputs, int input_count,
                       const unpool_tensor* outputs) const {
  check_inputs(inputs, input_count);
  check(inputs, input_count, outputs);
  return op_->workspace(std::min(elements(inputs[0]), kMaxElements),
                        std::min(elements(outputs[0]), kMaxElements));
}

void Node::run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
               const unpool_context& context) const {
  require(kHasCuda || !context.cuda, "this build has no CUDA kernels; reinstall with nvcc on PATH");
  check_inputs(inputs, input_count);
  Layout layout = check(inputs, input_count, outputs);
  for (int i = 0; i < input_count; ++i) check_data(entry_.info.inputs[i], inputs[i]);
  for (int i = 0; i < output_count_; ++i) check_data(entry_.info.outputs[i], outputs[i]);
  const unpool_tensor &x = inputs[0], &y = outputs[0];
  if (context.stored_channels_last) {
    require(inner_axes_ == 0 && x.rank == spatial_rank_ + 2,
            "channels-last storage needs a [N, C, spatial...] tensor");
    layout.outer = x.shape[0];
    layout.inner = x.shape[1];
    require(std::max(product(x.shape + 1, x.shape + x.rank),
                     product(y.shape + 1, y.shape + y.rank)) <= kMaxElements,
            "one channels-last sample is past the limit of ", kMaxElements, " elements");
  }
  int item = element_size(x.dtype), index_item = compact_ ? 1 : 8;
  if (elements(x) == 0 || elements(y) == 0) {
    require(elements(y) == 0 || input_with(UNPOOL_INDICES) < 0 || elements(inputs[1]) == 0,
            "an index is out of range: the tensor it points into is empty");
    return zero(y.data, elements(y) * item, context);
  }

  Job job{x.dtype, 0, int(layout.inner), layout.in, layout.out};
  job.compact = compact_;
  job.planar_indices = context.stored_channels_last && job.inner > 1;
  if (int i = input_with(UNPOOL_BIAS); i >= 0) {
    require(inputs[i].shape[0] <= kMaxElements, "the bias is past the limit of ", kMaxElements);
    job.bias = {inputs[i].data, int(inputs[i].shape[0]), 0,
                inner_axes_ || context.stored_channels_last, relu_};
  }
  int index_input = input_with(compact_ ? UNPOOL_CODES : UNPOOL_INDICES);
  const unpool_tensor* indices = output_count_ > 1 ? &outputs[1]
                                 : index_input > 0 ? &inputs[index_input]
                                                   : nullptr;
  int64_t x_slice = volume(job.in) * layout.inner, y_slice = volume(job.out) * layout.inner;
  int64_t index_slice = !indices          ? 0
                        : !compact_       ? elements(*indices) / layout.outer
                        : index_input > 0 ? x_slice
                                          : y_slice;
  if (compact_ && output_count_ > 1)  // the bytes that round the channels up to whole words
    zero(advance(indices->data, elements(y)), elements(*indices) * kCodesPerWord - elements(y),
         context);

  Device device{context, nullptr, int(&entry_ - table().data()) + 1};
  if constexpr (kHasCuda) {
    if (context.cuda) {
      require(context.workspace || op_->workspace(1, 1) == 0, "needs a workspace on the GPU");
      if (index_input > 0 && !context.ignore_faults) device.fault = cuda::fault_slot();
    }
  }
  int64_t step = kMaxElements / std::max(x_slice, y_slice);
  for (int64_t first = 0; first < layout.outer; first += step) {
    job.outer = int(std::min(step, layout.outer - first));
    job.x = advance(x.data, first * x_slice * item);
    job.y = advance(y.data, first * y_slice * item);
    job.indices = indices ? advance(indices->data, first * index_slice * index_item) : nullptr;
    if (job.bias.values) job.bias.first = int(first % job.bias.channels);
    op_->run(job, device);
  }
}

}  // namespace unpool
