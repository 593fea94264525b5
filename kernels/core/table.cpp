// Every operator of the domain. The adapters and the Python package read this table.
#include "core/table.h"

#include <algorithm>

#include "core/plain_node.h"

// The operators, each by the function in ops/ that defines it.
#define UNPOOL_OPERATORS(OP) \
  OP(indexed_max_pool)       \
  OP(indexed_max_pool_grad)  \
  OP(indexed_unpool)         \
  OP(indexed_unpool_grad)    \
  OP(adaptive_max_pool)      \
  OP(adaptive_max_pool_grad) \
  OP(adaptive_avg_pool)      \
  OP(adaptive_avg_pool_grad) \
  OP(nearest_upsample)       \
  OP(nearest_upsample_grad)  \
  OP(reflection_pad)         \
  OP(reflection_pad_grad)    \
  OP(border_pad)             \
  OP(border_pad_grad)        \
  OP(pad_to_size)            \
  OP(pad_to_size_grad)       \
  OP(fused_max_pool)         \
  OP(fused_remap)            \
  OP(fused_unpool)           \
  OP(norm_coefficients)      \
  OP(channel_means)          \
  OP(gate_coefficients)      \
  OP(convolution)            \
  OP(write_channels)

namespace unpool {

#define DECLARE(function) Definition function();
UNPOOL_OPERATORS(DECLARE)

namespace {

void drop_attribute(Definition& op, const std::string& name) {
  auto& list = op.attributes;
  list.erase(std::remove_if(list.begin(), list.end(), [&](auto& a) { return a.name == name; }),
             list.end());
}

// The retired operators are plain ones whose options were part of their names.
struct Retired {
  const char* name;
  Definition (*base)();
  bool compact, biased;
};

constexpr Retired kRetired[] = {{"CompactMaxPool", indexed_max_pool, true, false},
                                {"CompactUnpool", indexed_unpool, true, false},
                                {"CompactMaxPoolGrad", indexed_max_pool_grad, true, false},
                                {"BiasIndexedMaxPool", indexed_max_pool, false, true},
                                {"BiasCompactMaxPool", indexed_max_pool, true, true},
                                {"BiasNearestUpsample", nearest_upsample, false, true},
                                {"BiasReflectionPad", reflection_pad, false, true}};

Definition define(const Retired& retired) {
  Definition op = retired.base();
  op.name = retired.name;
  op.doc = "Kept for stored graphs and engines.";
  op.kind = UNPOOL_RETIRED;
  drop_attribute(op, "compact");
  if (retired.compact) {
    for (auto* ports : {&op.inputs, &op.outputs})
      for (unpool_port& port : *ports)
        if (port.role == UNPOOL_INDICES) port = {"codes", UNPOOL_CODES, UNPOOL_INT32, 0};
    drop_attribute(op, "return_indices");
  }
  if (retired.biased) {
    op.inputs.insert(op.inputs.begin() + 1, {"bias", UNPOOL_BIAS, 0, 0});
    op.attributes.push_back({"relu", UNPOOL_INT, "1 applies ReLU after the bias. Default 0."});
    op.dtypes = stage_types();
  }
  return op;
}

std::vector<Entry> make_table() {
#define CALL(function) function(),
  std::vector<Definition> definitions = {UNPOOL_OPERATORS(CALL)};
  for (const Retired& retired : kRetired) definitions.push_back(define(retired));

  std::vector<Entry> entries(definitions.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    Definition& op = entries[i].definition = definitions[i];
    op.attributes.insert(
        op.attributes.begin(),
        {{"spatial_rank", UNPOOL_INT, "The number of spatial axes: 1, 2 or 3. Required."},
         {"inner_axes", UNPOOL_INT,
          "The number of axes after the spatial ones: 0 (default) for channels-first, 1 for "
          "channels-last and batch-last."}});
    entries[i].info = {op.name,
                       op.doc,
                       op.inputs.data(),
                       op.outputs.data(),
                       op.attributes.data(),
                       op.dtypes.data(),
                       int32_t(op.inputs.size()),
                       int32_t(op.outputs.size()),
                       int32_t(op.attributes.size()),
                       int32_t(op.dtypes.size()),
                       op.kind,
                       op.in_place};
  }
  return entries;
}

}  // namespace

const std::vector<Entry>& table() {
  static const std::vector<Entry> entries = make_table();
  return entries;
}

std::unique_ptr<Node> create_node(const Entry& entry, const Attributes& attributes) {
  if (entry.definition.create_node) return entry.definition.create_node(entry, attributes);
  return std::make_unique<PlainNode>(entry, attributes);
}

}  // namespace unpool
