#include "core/plain_node.h"

#include <algorithm>
#include <cstring>

#include "core/tensor_checks.h"
#include "cuda/faults.h"
#include "cuda/runtime.h"
#include "ops/sliding_window.h"

namespace unpool {
namespace {

void zero(void* data, int64_t bytes, const unpool_context& context) {
  if (bytes == 0) return;
  if (!context.cuda) {
    std::memset(data, 0, bytes);
  } else if constexpr (kHasCuda) {
    cuda::zero(data, bytes, context.stream);
  }
}

char* advance(const void* data, int64_t bytes) {
  return data ? static_cast<char*>(const_cast<void*>(data)) + bytes : nullptr;
}

}  // namespace

PlainNode::PlainNode(const Entry& entry, const Attributes& attributes)
    : Node(entry),
      op_(entry.definition.create(attributes)),
      spatial_rank_(attributes.spatial_rank()),
      inner_axes_(attributes.flag("inner_axes")),
      activation_(attributes.flag("relu") ? kRelu : activation_in(attributes, "activation")) {
  const unpool_port& last = entry.definition.outputs.back();
  output_count_ = entry.info.output_count - (last.optional && !attributes.flag("return_indices"));
  index_input_ = std::max(input_with(UNPOOL_INDICES), input_with(UNPOOL_CODES));
  const unpool_port& indices = index_input_ > 0 ? entry.info.inputs[index_input_] : last;
  compact_ = indices.role == UNPOOL_CODES || attributes.flag("compact");
  require(!compact_ || index_input_ > 0 || output_count_ > 1, "'compact' needs return_indices = 1");
  if (attributes.has("output_size")) output_size_ = attributes.per_axis("output_size", -1);
  if (compact_) SlidingWindow::check_codes(attributes.per_axis("kernel_shape", 1));
}

int PlainNode::input_with(unpool_role role) const {
  for (int i = 0; i < entry_.info.input_count; ++i)
    if (entry_.info.inputs[i].role == role) return i;
  return -1;
}

int PlainNode::first_spatial(int rank) const {
  int least = spatial_rank_ + inner_axes_;
  require(rank >= least && rank <= UNPOOL_MAX_RANK, "with ", spatial_rank_,
          " spatial axes the input needs rank ", least, " to ", UNPOOL_MAX_RANK, ", not ", rank);
  return rank - least;
}

int PlainNode::channel_axis(int rank) const {
  int axis = inner_axes_ ? rank - 1 : first_spatial(rank) - 1;
  require(axis >= 0, "the input needs a channel axis");
  return axis;
}

int64_t PlainNode::samples(const unpool_tensor& x) const {
  return product(x.shape, x.shape + std::min(first_spatial(x.rank), channel_axis(x.rank)));
}

bool PlainNode::fits_jobs(const Layout& layout) const {
  constexpr int kMaxSlabs = 1 << 16;  // each is a launch of its own
  const int axis = 3 - spatial_rank_, in = layout.in[axis], out = layout.out[axis];
  auto fits = [&](const Axes<int>& size, int slabs) {
    int64_t sizes[] = {size[0], size[1], size[2], layout.inner};
    sizes[axis] = slabs;
    return product(sizes, sizes + 4) <= kMaxElements;
  };
  if (fits(layout.in, in) && fits(layout.out, out)) return true;
  const int read = std::min(op_->slabs_read(axis, in, out), in);
  return entry_.info.kind == UNPOOL_PLAIN && spatial_rank_ > 1 && read > 0 &&
         std::max(in, out) <= kMaxSlabs && fits(layout.in, read) && fits(layout.out, 1);
}

void PlainNode::check_input_count(int count) const {
  int most = entry_.info.input_count, least = most - entry_.info.inputs[most - 1].optional;
  require(count >= least && count <= most, "got ", count, " inputs; it takes ", least,
          most > least ? " and an optional size" : "");
}

void PlainNode::rules(int output, int rank, int input_count, unpool_axis_rule* rules) const {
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
  if (const unpool_port& port = entry_.info.outputs[output]; holds_codes(port)) {
    int axis = channel_axis(rank), per_word = element_size(port.dtype);
    rules[axis] = {0, axis, 1, per_word - 1, per_word};
  }
}

void PlainNode::check_inputs(const unpool_tensor* inputs, int count) const {
  check_input_count(count);
  const unpool_tensor& x = inputs[0];
  first_spatial(x.rank);
  check_first_input(x);
  for (int i = 1; i < count; ++i) {
    const unpool_port& port = entry_.info.inputs[i];
    check_type(port, inputs[i], x.dtype);
    if (port.role == UNPOOL_SIZE)
      check_shape(port, inputs[i], {nullptr, 0, 1, {spatial_rank_}});
    else if (port.role == UNPOOL_BIAS)
      check_shape(port, inputs[i], {nullptr, 0, 1, {x.shape[channel_axis(x.rank)]}});
    else if (port.role == UNPOOL_COEFFICIENTS)
      check_coefficients(port, inputs[i], samples(x), x.shape[channel_axis(x.rank)]);
    else
      require(inputs[i].rank == x.rank, "'", port.name, "' must have rank ", x.rank, ", not ",
              inputs[i].rank);
  }
}

void PlainNode::check_like(const unpool_port& port, const unpool_tensor& tensor,
                           const unpool_tensor& pooled) const {
  check_type(port, tensor, pooled.dtype);
  check_shape(
      port, tensor,
      holds_codes(port) ? codes_for(pooled, channel_axis(pooled.rank), port.dtype) : pooled);
}

PlainNode::Layout PlainNode::check(const unpool_tensor* inputs, int input_count,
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
    correct(wanted);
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
    require(product(t->shape + first, t->shape + last) <= kMaxElements, "shape ", ShapeOf{*t},
            " is past the limit of ", kMaxElements, " elements from the first spatial axis on");
    require(elements(*t) <= kMaxTensorElements, "shape ", ShapeOf{*t},
            " is past the limit of 2^48 elements");
  }
  require(fits_jobs(layout), "shape ", ShapeOf{elements(x) > elements(y) ? x : y},
          " is past the limit of ", kMaxElements, " elements from the first spatial axis on");

  if (output_count_ > 1) check_like(entry_.info.outputs[1], outputs[1], y);
  if (int i = index_input_; i > 0) {
    std::optional<SizeRule> size = op_->default_size(2);
    check_like(entry_.info.inputs[i], inputs[i], size && size->source == UNPOOL_INDICES ? y : x);
  }
  return layout;
}

size_t PlainNode::workspace(const unpool_tensor* inputs, int input_count,
                            const unpool_tensor* outputs) const {
  check_inputs(inputs, input_count);
  check(inputs, input_count, outputs);
  return workspace_bound(elements(inputs[0]), elements(outputs[0]));
}

size_t PlainNode::workspace_bound(int64_t x_count, int64_t y_count) const {
  return op_->workspace(std::min(x_count, kMaxElements), std::min(y_count, kMaxElements));
}

void PlainNode::correct(unpool_tensor& output) const {
  int64_t* size = output.shape + first_spatial(output.rank);
  for (int i = 0; i < spatial_rank_ && op_->keeps_one(); ++i)
    size[i] = std::max<int64_t>(size[i], 1);
}

void PlainNode::run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                    const unpool_context& context) const {
  check_inputs(inputs, input_count);
  Layout layout = check(inputs, input_count, outputs);
  check_memory(inputs, input_count, outputs, context);
  const unpool_tensor &x = inputs[0], &y = outputs[0];
  if (context.stored_channels_last) {
    require(inner_axes_ == 0 && x.rank == spatial_rank_ + 2,
            "channels-last storage needs a [N, C, spatial...] tensor");
    layout.outer = x.shape[0];
    layout.inner = x.shape[1];
    // Such a sample's indices are not stored in slabs.
    const bool has_indices = output_count_ > 1 || index_input_ > 0;
    require(has_indices ? std::max(product(x.shape + 1, x.shape + x.rank),
                                   product(y.shape + 1, y.shape + y.rank)) <= kMaxElements
                        : fits_jobs(layout),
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
  Stage stage{};
  if (int i = input_with(UNPOOL_COEFFICIENTS); i >= 0) stage = stage_of(inputs[i], activation_);
  if (int i = input_with(UNPOOL_BIAS); i >= 0) stage = {nullptr, inputs[i].data, 0, 0, activation_};
  const unpool_tensor* indices = output_count_ > 1  ? &outputs[1]
                                 : index_input_ > 0 ? &inputs[index_input_]
                                                    : nullptr;
  int64_t x_slice = volume(job.in) * layout.inner, y_slice = volume(job.out) * layout.inner;
  int64_t index_slice = !indices           ? 0
                        : !compact_        ? elements(*indices) / layout.outer
                        : index_input_ > 0 ? x_slice
                                           : y_slice;
  if (compact_ && output_count_ > 1)  // the bytes that round the channels up to whole words
    zero(advance(indices->data, elements(y)),
         elements(*indices) * element_size(indices->dtype) - elements(y), context);

  Device device{context, nullptr, int(&entry_ - table().data()) + 1};
  if constexpr (kHasCuda) {
    if (context.cuda) {
      require(context.workspace || op_->workspace(1, 1) == 0, "needs a workspace on the GPU");
      if (index_input_ > 0 && !context.ignore_faults)
        device.fault = cuda::fault_slot(context.stream);
    }
  }
  int64_t step = std::max<int64_t>(kMaxElements / std::max(x_slice, y_slice), 1);
  const bool staged_planes = stage.is_active() && !inner_axes_ && !context.stored_channels_last;
  const int64_t planes = staged_planes ? x.shape[channel_axis(x.rank)] : 1;
  for (int64_t first = 0; first < layout.outer; first += job.outer) {
    // With a stage, a job has whole samples, or else a part of one.
    const int64_t plane = first % planes;
    job.outer = int(step >= planes ? std::min(step / planes * planes, layout.outer - first)
                                   : std::min(step, planes - plane));
    job.planes_per_sample = staged_planes ? int(std::min<int64_t>(planes, job.outer)) : 0;
    job.stage = stage;
    job.stage.bias = advance(stage.bias, plane * item);
    if (stage.coefficients) job.stage.coefficients += first / planes * stage.sample_step + plane;
    job.x = advance(x.data, first * x_slice * item);
    job.y = advance(y.data, first * y_slice * item);
    job.indices = indices ? advance(indices->data, first * index_slice * index_item) : nullptr;
    op_->run(job, device);
  }
}

}  // namespace unpool
