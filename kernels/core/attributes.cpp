#include "core/attributes.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <iomanip>

#include "core/error.h"

namespace unpool {

Attributes::Attributes(const unpool_op_info& op, const unpool_attribute* given, int count) {
  for (const unpool_attribute* a = given; a < given + count; ++a) {
    require(a->name != nullptr, "an attribute has no name");
    require(std::any_of(op.attributes, op.attributes + op.attribute_count,
                        [&](auto& known) { return !std::strcmp(known.name, a->name); }),
            "there is no attribute '", a->name, "'");
    require(a->count > 0 && a->values, "attribute '", a->name, "' holds no number");
    require(values_.try_emplace(a->name, a->values, a->values + a->count).second, "attribute '",
            a->name, "' is given twice");
  }
  spatial_rank_ = integers("spatial_rank", 1, 1, 3)[0];
}

const std::vector<double>& Attributes::numbers(const char* name, int count) const {
  require(has(name), "attribute '", name, "' is required");
  const auto& values = values_.at(name);
  require(int(values.size()) == count, "attribute '", name, "' needs ", count,
          count == 1 ? " value" : " values", ", not ", values.size());
  return values;
}

std::vector<int> Attributes::integers(const char* name, int count, int least, int most) const {
  const auto& values = numbers(name, count);
  for (double value : values) {
    require(value >= INT_MIN && value <= INT_MAX && value == std::floor(value), "attribute '", name,
            "' takes 32-bit integers, not ", std::setprecision(19), value);
    require(value >= least, "attribute '", name, "' must be at least ", least, ", not ",
            int(value));
    require(value <= most, "attribute '", name, "' must be at most ", most, ", not ", int(value));
  }
  return {values.begin(), values.end()};
}

std::vector<float> Attributes::reals(const char* name, int count) const {
  const auto& values = numbers(name, count);
  for (double value : values)
    require(value >= 0 && value <= FLT_MAX, "attribute '", name,
            "' must be finite and not negative, not ", value);
  return {values.begin(), values.end()};
}

int Attributes::integer(const char* name, int least, int most) const {
  return has(name) ? integers(name, 1, least, most)[0] : least;
}

std::vector<int> Attributes::list(const char* name, int longest, int least, int most) const {
  if (!has(name)) return {};
  return integers(name, std::min(int(values_.at(name).size()), longest), least, most);
}

bool Attributes::flag(const char* name) const { return integer(name, 0, 1); }

float Attributes::real(const char* name) const { return reals(name, 1)[0]; }

Axes<int> Attributes::per_axis(const char* name, int least,
                               std::optional<Axes<int>> fallback) const {
  if (fallback && !has(name)) return *fallback;
  Axes<int> result = kOnes;
  auto values = integers(name, spatial_rank_, least);
  std::copy_backward(values.begin(), values.end(), result.axis + 3);
  return result;
}

Axes<float> Attributes::floats(const char* name) const {
  Axes<float> result{};
  if (!has(name)) return result;
  auto values = reals(name, spatial_rank_);
  std::copy_backward(values.begin(), values.end(), result.axis + 3);
  return result;
}

Pads Attributes::pads(int least, const char* name) const {
  Pads result{};
  if (!has(name)) return result;
  auto values = integers(name, 2 * spatial_rank_, least);
  std::copy_backward(values.begin(), values.begin() + spatial_rank_, result.begin.axis + 3);
  std::copy_backward(values.begin() + spatial_rank_, values.end(), result.end.axis + 3);
  return result;
}

}  // namespace unpool
