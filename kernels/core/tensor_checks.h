// Checks of the tensors that a node is given. Each refusal names the port.
#pragma once

#include <algorithm>

#include "core/error.h"
#include "core/job.h"

namespace unpool {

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

inline const char* type_name(int dtype) {
  static const char* const names[] = {"undefined",  "float32", "uint8",  "int8",   "uint16",
                                      "int16",      "int32",   "int64",  "string", "bool",
                                      "float16",    "float64", "uint32", "uint64", "complex64",
                                      "complex128", "bfloat16"};
  return dtype >= 0 && dtype < int(std::size(names)) ? names[dtype] : "an unknown type";
}

// Saturates just past kMaxTensorElements.
inline int64_t product(const int64_t* begin, const int64_t* end) {
  __int128 result = 1;
  for (; begin < end; ++begin) result = std::min<__int128>(result * *begin, kMaxTensorElements + 1);
  return int64_t(result);
}

inline int64_t elements(const unpool_tensor& t) { return product(t.shape, t.shape + t.rank); }

inline void check_type(const unpool_port& port, const unpool_tensor& tensor, int value_type) {
  int wanted = port.dtype ? port.dtype : value_type;
  require(tensor.dtype == wanted, "'", port.name, "' must be ", type_name(wanted), ", not ",
          type_name(tensor.dtype));
}

inline void check_shape(const unpool_port& port, const unpool_tensor& given,
                        const unpool_tensor& wanted) {
  require(
      given.rank == wanted.rank && std::equal(given.shape, given.shape + given.rank, wanted.shape),
      "'", port.name, "' must have shape ", ShapeOf{wanted}, ", not ", ShapeOf{given});
}

inline void check_data(const unpool_port& port, const unpool_tensor& tensor) {
  if (port.role == UNPOOL_SIZE || elements(tensor) == 0) return;
  require(tensor.data && uintptr_t(tensor.data) % element_size(tensor.dtype) == 0, "the data of '",
          port.name, "' is null or not aligned to its element size");
}

// The shape of the codes for `pooled`: its bytes are packed into `dtype` along the channel axis.
inline unpool_tensor codes_for(unpool_tensor pooled, int channel_axis, int dtype) {
  int64_t& channels = pooled.shape[channel_axis];
  channels = ceil_div<int64_t>(channels, element_size(dtype));
  return pooled;
}

inline void check_coefficients(const unpool_port& port, const unpool_tensor& given, int64_t samples,
                               int64_t channels) {
  require(channels <= kMaxElements / kCoefficientRows, "there are too many channels");
  check_type(port, given, 0);
  check_shape(port, given,
              {nullptr, 0, 3, {given.shape[0] == 1 ? 1 : samples, kCoefficientRows, channels}});
}

inline Stage stage_of(const unpool_tensor& coefficients, Activation activation) {
  if (!coefficients.dtype) return {nullptr, nullptr, 0, 0, activation};
  const int channels = int(coefficients.shape[2]);
  return {static_cast<const float*>(coefficients.data), nullptr, channels,
          coefficients.shape[0] == 1 ? 0 : kCoefficientRows * channels, activation};
}

}  // namespace unpool
