// Checked access to a node's attributes.
#pragma once

#include <climits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/job.h"

namespace unpool {

struct Pads {
  Axes<int> begin, end;
  int64_t total(int axis) const { return int64_t{begin[axis]} + end[axis]; }
};

class Attributes {
 public:
  Attributes(const unpool_op_info& op, const unpool_attribute* given, int count);

  int spatial_rank() const { return spatial_rank_; }
  bool has(const char* name) const { return values_.count(name) > 0; }
  bool flag(const char* name) const;
  // One integer within these bounds; `least` by default.
  int integer(const char* name, int least, int most = INT_MAX) const;
  // Up to `longest` integers within these bounds; none by default.
  std::vector<int> list(const char* name, int longest, int least, int most) const;
  // One finite, non-negative float. It is required.
  float real(const char* name) const;
  // One integer per spatial axis, each at least `least`. The unused leading axes get 1.
  // Without a fallback the attribute is required.
  Axes<int> per_axis(const char* name, int least, std::optional<Axes<int>> fallback = {}) const;
  // One finite, non-negative float per spatial axis; zeros by default.
  Axes<float> floats(const char* name) const;
  // All beginnings, then all ends; zeros by default.
  Pads pads(int least, const char* name = "pads") const;

 private:
  std::vector<float> reals(const char* name, int count) const;
  const std::vector<double>& numbers(const char* name, int count) const;
  std::vector<int> integers(const char* name, int count, int least, int most = INT_MAX) const;

  std::map<std::string, std::vector<double>> values_;
  int spatial_rank_;
};

constexpr Axes<int> kOnes{{1, 1, 1}};

}  // namespace unpool
