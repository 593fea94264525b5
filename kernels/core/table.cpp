// Every operator of the domain. The adapters and the Python package read this table.
#include "core/table.h"

#include <algorithm>

// The operators, each by the function in ops/ that defines it.
#define UNPOOL_OPERATORS(OP) \
  OP(indexed_max_pool)       \
  OP(indexed_max_pool_grad)  \
  OP(indexed_unpool)         \
  OP(indexed_unpool_grad)    \
  OP(adaptive_max_pool)      \
  OP(adaptive_max_pool_grad) \
  OP(nearest_upsample)       \
  OP(nearest_upsample_grad)  \
  OP(reflection_pad)         \
  OP(reflection_pad_grad)

namespace unpool {

#define DECLARE(function) Definition function();
UNPOOL_OPERATORS(DECLARE)

namespace {

void drop_attribute(Definition& op, const std::string& name) {
  auto& list = op.attributes;
  list.erase(std::remove_if(list.begin(), list.end(), [&](auto& a) { return a.name == name; }),
             list.end());
}

Definition compact(Definition op, const char* name, const char* doc) {
  for (auto* ports : {&op.inputs, &op.outputs})
    for (unpool_port& port : *ports)
      if (port.role == UNPOOL_INDICES) port = {"codes", UNPOOL_CODES, UNPOOL_INT32, 0};
  drop_attribute(op, "return_indices");
  op.name = name;
  op.doc = doc;
  return op;
}

Definition biased(Definition op, const char* name) {
  op.inputs.insert(op.inputs.begin() + 1, {"bias", UNPOOL_BIAS, 0, 0});
  op.attributes.push_back({"relu", UNPOOL_INT, "1 applies ReLU after the bias. Default 0."});
  op.dtypes = {UNPOOL_FLOAT32, UNPOOL_FLOAT16};
  op.name = name;
  op.doc = "Adds a bias per channel to `x`, and then acts as the operator named after `Bias`.";
  return op;
}

std::vector<Entry> make_table() {
  Definition compact_pool = compact(indexed_max_pool(), "CompactMaxPool",
                                    "`IndexedMaxPool` that gives codes in place of indices.");
#define CALL(function) function(),
  std::vector<Definition> definitions = {UNPOOL_OPERATORS(CALL)};
  // The forms that graph optimisation puts in.
  definitions.insert(
      definitions.end(),
      {compact_pool,
       compact(indexed_unpool(), "CompactUnpool",
               "`IndexedUnpool` from codes. It takes the pool's window and input size."),
       compact(indexed_max_pool_grad(), "CompactMaxPoolGrad", "`IndexedMaxPoolGrad` from codes."),
       biased(indexed_max_pool(), "BiasIndexedMaxPool"), biased(compact_pool, "BiasCompactMaxPool"),
       biased(nearest_upsample(), "BiasNearestUpsample"),
       biased(reflection_pad(), "BiasReflectionPad")});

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
                       int32_t(op.dtypes.size())};
  }
  return entries;
}

}  // namespace

const std::vector<Entry>& table() {
  static const std::vector<Entry> entries = make_table();
  return entries;
}

}  // namespace unpool
