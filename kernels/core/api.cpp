// The C API: no exception passes it.
#include <cstdio>
#include <cstring>

#include "core/error.h"
#include "core/node.h"
#include "cuda/faults.h"
#include "cuda/runtime.h"

using namespace unpool;

namespace {

const char* message(const char* op, const char* cause) noexcept {
  thread_local char text[512];
  std::snprintf(text, sizeof text, "%s%s%s", op, *op ? ": " : "", cause);
  return text;
}

template <class Body>
const char* guarded(const char* op, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return message(op, error.what());
  }
}

const Node& self(const unpool_node* node) { return *static_cast<const Node*>(node); }

const char* name(const unpool_node* node) { return self(node).entry().info.name; }

}  // namespace

const unpool_op_info* unpool_op(int32_t index) {
  return index >= 0 && size_t(index) < table().size() ? &table()[index].info : nullptr;
}

const char* unpool_cuda_architectures() { return UNPOOL_CUDA_ARCHITECTURES; }

const char* unpool_cuda_device() {
  if constexpr (kHasCuda) return cuda::device_name();
  return nullptr;
}

int32_t unpool_cuda_version() {
  if constexpr (kHasCuda) return cuda::toolkit_version();
  return 0;
}

const char* unpool_cuda_test() {
  if constexpr (kHasCuda) return guarded("", cuda::test_launch);
  return "this build has no CUDA kernels; reinstall with nvcc on PATH";
}

const char* unpool_create(const char* op, const unpool_attribute* attributes, int32_t count,
                          unpool_node** node) {
  return guarded(op, [&] {
    for (const Entry& entry : table()) {
      if (std::strcmp(entry.info.name, op)) continue;
      *node = create_node(entry, Attributes(entry.info, attributes, count)).release();
      return;
    }
    fail("there is no such operator in " UNPOOL_DOMAIN " opset ", UNPOOL_OPSET);
  });
}

void unpool_destroy(unpool_node* node) { delete static_cast<Node*>(node); }

int32_t unpool_output_count(const unpool_node* node) { return self(node).output_count(); }

int32_t unpool_output_rank(const unpool_node* node, int32_t output, int32_t rank) {
  return self(node).output_rank(output, rank);
}

int64_t unpool_axis_size(const unpool_axis_rule* rule, int64_t n) { return evaluate(*rule, n); }

const char* unpool_shape_rules(const unpool_node* node, int32_t output, int32_t rank,
                               int32_t input_count, unpool_axis_rule* rules) {
  return guarded(name(node), [&] { self(node).rules(output, rank, input_count, rules); });
}

const char* unpool_infer(const unpool_node* node, const unpool_tensor* inputs, int32_t input_count,
                         unpool_tensor* outputs) {
  return guarded(name(node), [&] { self(node).infer(inputs, input_count, outputs); });
}

const char* unpool_workspace_size(const unpool_node* node, const unpool_tensor* inputs,
                                  int32_t input_count, const unpool_tensor* outputs,
                                  size_t* bytes) {
  return guarded(name(node), [&] { *bytes = self(node).workspace(inputs, input_count, outputs); });
}

size_t unpool_workspace_bound(const unpool_node* node, int64_t x_count, int64_t y_count) {
  return self(node).workspace_bound(x_count, y_count);
}

const char* unpool_run(const unpool_node* node, const unpool_tensor* inputs, int32_t input_count,
                       const unpool_tensor* outputs, const unpool_context* context) {
  return guarded(name(node), [&] { self(node).run(inputs, input_count, outputs, *context); });
}

const char* unpool_run_at(const unpool_call* call, void* const* words) {
  const Node& node = self(call->node);
  return guarded(name(call->node), [&] {
    const unpool_context context{words[0] != nullptr, 0, 0, words[1], words[2]};
    const int count = call->input_count;
    require(count >= 0 && count <= node.entry().info.input_count, "got ", count, " inputs");
    std::vector<unpool_tensor> tensors(count + node.output_count());
    void* const* address = words + 3;
    for (int i = 0; i < int(tensors.size()); ++i) {
      tensors[i] = i < count ? call->inputs[i] : call->outputs[i - count];
      if (i >= count || (tensors[i].dtype && node.entry().info.inputs[i].role != UNPOOL_SIZE))
        tensors[i].data = *address++;
    }
    node.run(tensors.data(), count, tensors.data() + count, context);
  });
}

unpool_watch* unpool_create_watch(int32_t replays_graphs) {
  unpool_watch* watch = nullptr;
  if constexpr (kHasCuda) guarded("", [&] { watch = cuda::create_watch(replays_graphs); });
  return watch;
}

void unpool_destroy_watch(unpool_watch* watch) {
  if constexpr (kHasCuda) {
    if (watch) cuda::destroy_watch(watch);
  }
}

void unpool_use_watch(unpool_watch* watch) {
  if constexpr (kHasCuda) cuda::use_watch(watch);
}

const char* unpool_take_fault(int32_t any_thread) {
  if constexpr (kHasCuda) {
    if (int code = cuda::take_fault(any_thread))
      return message(unpool_op(code - 1)->name,
                     "an index was out of range in a run on the GPU; that run's result is invalid");
  }
  return nullptr;
}

const char* unpool_synchronize(void* stream) {
  if constexpr (kHasCuda) {
    if (const char* error = guarded("unpool", [&] { cuda::synchronize(stream); })) return error;
  }
  return unpool_take_fault(0);
}
