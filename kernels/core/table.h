#pragma once

#include "core/operator.h"

namespace unpool {

struct Entry {
  Definition definition;
  unpool_op_info info;  // points into `definition`
};

const std::vector<Entry>& table();

// Checks the attributes.
std::unique_ptr<Node> create_node(const Entry& entry, const Attributes& attributes);

}  // namespace unpool
