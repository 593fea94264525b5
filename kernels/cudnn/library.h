// The part of cuDNN 9's backend API that we call. It is loaded at first use, so that our libraries
// build without cuDNN's headers and load without cuDNN.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

namespace unpool::cudnn {

// Each constant has the value of the one in cudnn_graph.h that its comment names.
// tests/native/test_convolution.py compares them.
enum Kind {
  kPointwise = 0,            // BACKEND_POINTWISE_DESCRIPTOR
  kGeometry = 1,             // BACKEND_CONVOLUTION_DESCRIPTOR
  kEngine = 2,               // BACKEND_ENGINE_DESCRIPTOR
  kConfig = 3,               // BACKEND_ENGINECFG_DESCRIPTOR
  kHeuristic = 4,            // BACKEND_ENGINEHEUR_DESCRIPTOR
  kPlan = 5,                 // BACKEND_EXECUTION_PLAN_DESCRIPTOR
  kKnob = 7,                 // BACKEND_KNOB_CHOICE_DESCRIPTOR
  kForward = 10,             // BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR
  kBackward = 12,            // BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR
  kPointwiseOperation = 13,  // BACKEND_OPERATION_POINTWISE_DESCRIPTOR
  kGraph = 15,               // BACKEND_OPERATIONGRAPH_DESCRIPTOR
  kPointers = 16,            // BACKEND_VARIANT_PACK_DESCRIPTOR
  kTensor = 17,              // BACKEND_TENSOR_DESCRIPTOR
};

enum Type {
  kHandleType = 0,       // TYPE_HANDLE
  kDataType = 1,         // TYPE_DATA_TYPE
  kBoolType = 2,         // TYPE_BOOLEAN
  kIntType = 3,          // TYPE_INT64
  kFloatType = 4,        // TYPE_FLOAT
  kPointerType = 6,      // TYPE_VOID_PTR
  kConvolutionType = 7,  // TYPE_CONVOLUTION_MODE
  kHeuristicType = 8,    // TYPE_HEUR_MODE
  kKnobType = 9,         // TYPE_KNOB_TYPE
  kNanType = 10,         // TYPE_NAN_PROPOGATION
  kNumericalType = 11,   // TYPE_NUMERICAL_NOTE
  kPointwiseType = 14,   // TYPE_POINTWISE_MODE
  kDescriptorType = 15,  // TYPE_BACKEND_DESCRIPTOR
  kBehaviorType = 19,    // TYPE_BEHAVIOR_NOTE
  kCharType = 24,        // TYPE_CHAR
};

enum Value {
  kFloat32 = 0,           // DATA_FLOAT
  kFloat16 = 2,           // DATA_HALF
  kBoolean = 11,          // DATA_BOOLEAN
  kCrossCorrelation = 1,  // CROSS_CORRELATION
  kPropagateNan = 1,      // PROPAGATE_NAN
  kFallbacks = 2,         // HEUR_MODE_FALLBACK
  kRankedSlowly = 1,      // HEUR_MODE_B
  kRanked = 3,            // HEUR_MODE_A
  kTensorCores = 0,       // NUMERICAL_NOTE_TENSOR_CORE
  kNarrowsInputs = 1,     // NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
  kFft = 3,               // NUMERICAL_NOTE_FFT
  kNotRepeatable = 4,     // NUMERICAL_NOTE_NONDETERMINISTIC
  kCompiles = 0,          // BEHAVIOR_NOTE_RUNTIME_COMPILATION
  kAdd = 0,               // POINTWISE_ADD
  kMultiply = 1,          // POINTWISE_MUL
  kMaximum = 3,           // POINTWISE_MAX
  kCopyStep = 21,         // POINTWISE_IDENTITY
  kReluStep = 100,        // POINTWISE_RELU_FWD
  kEluStep = 103,         // POINTWISE_ELU_FWD
  kSiluStep = 106,        // POINTWISE_SWISH_FWD
  kGreater = 302,         // POINTWISE_CMP_GT
  kSelect = 601,          // POINTWISE_BINARY_SELECT
};

// An attribute of a descriptor, whose elements are stored as T.
template <class T>
struct Field {
  int name;
  Type type;
};
using Ints = Field<int64_t>;
using Enums = Field<int>;
using Pointers = Field<void*>;
class Descriptor;
using Descriptors = Field<Descriptor>;

constexpr Enums kStepMode{0, kPointwiseType};                 // ATTR_POINTWISE_MODE
constexpr Enums kStepPrecision{1, kDataType};                 // ATTR_POINTWISE_MATH_PREC
constexpr Enums kStepNans{2, kNanType};                       // ATTR_POINTWISE_NAN_PROPAGATION
constexpr Enums kSumPrecision{100, kDataType};                // ATTR_CONVOLUTION_COMP_TYPE
constexpr Enums kConvolutionMode{101, kConvolutionType};      // ATTR_CONVOLUTION_CONV_MODE
constexpr Ints kDilations{102, kIntType};                     // ATTR_CONVOLUTION_DILATIONS
constexpr Ints kSteps{103, kIntType};                         // ATTR_CONVOLUTION_FILTER_STRIDES
constexpr Ints kEndPads{104, kIntType};                       // ATTR_CONVOLUTION_POST_PADDINGS
constexpr Ints kBeginPads{105, kIntType};                     // ATTR_CONVOLUTION_PRE_PADDINGS
constexpr Ints kSpatialRank{106, kIntType};                   // ATTR_CONVOLUTION_SPATIAL_DIMS
constexpr Enums kHeuristicMode{200, kHeuristicType};          // ATTR_ENGINEHEUR_MODE
constexpr Descriptors kHeuristicGraph{201, kDescriptorType};  // ATTR_ENGINEHEUR_OPERATION_GRAPH
constexpr Descriptors kResults{202, kDescriptorType};         // ATTR_ENGINEHEUR_RESULTS
constexpr Descriptors kConfigEngine{300, kDescriptorType};    // ATTR_ENGINECFG_ENGINE
constexpr Descriptors kConfigKnobs{302, kDescriptorType};     // ATTR_ENGINECFG_KNOB_CHOICES
constexpr Pointers kPlanHandle{400, kHandleType};             // ATTR_EXECUTION_PLAN_HANDLE
constexpr Descriptors kPlanConfig{401, kDescriptorType};      // ATTR_EXECUTION_PLAN_ENGINE_CONFIG
constexpr Ints kPlanWorkspace{402, kIntType};                 // ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
constexpr Field<char> kPlanText{405, kCharType};          // ATTR_EXECUTION_PLAN_JSON_REPRESENTATION
constexpr Enums kKnobName{600, kKnobType};                // ATTR_KNOB_CHOICE_KNOB_TYPE
constexpr Ints kKnobValue{601, kIntType};                 // ATTR_KNOB_CHOICE_KNOB_VALUE
constexpr Descriptors kStep{750, kDescriptorType};        // ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR
constexpr Descriptors kStepX{751, kDescriptorType};       // ATTR_OPERATION_POINTWISE_XDESC
constexpr Descriptors kStepB{752, kDescriptorType};       // ATTR_OPERATION_POINTWISE_BDESC
constexpr Descriptors kStepY{753, kDescriptorType};       // ATTR_OPERATION_POINTWISE_YDESC
constexpr Descriptors kStepMask{758, kDescriptorType};    // ATTR_OPERATION_POINTWISE_TDESC
constexpr Pointers kGraphHandle{800, kHandleType};        // ATTR_OPERATIONGRAPH_HANDLE
constexpr Descriptors kOperations{801, kDescriptorType};  // ATTR_OPERATIONGRAPH_OPS
constexpr Ints kAlignment{900, kIntType};                 // ATTR_TENSOR_BYTE_ALIGNMENT
constexpr Enums kElementType{901, kDataType};             // ATTR_TENSOR_DATA_TYPE
constexpr Ints kShape{902, kIntType};                     // ATTR_TENSOR_DIMENSIONS
constexpr Ints kStrides{903, kIntType};                   // ATTR_TENSOR_STRIDES
constexpr Ints kTensorId{906, kIntType};                  // ATTR_TENSOR_UNIQUE_ID
constexpr Field<uint8_t> kIsVirtual{907, kBoolType};      // ATTR_TENSOR_IS_VIRTUAL
constexpr Ints kIds{1000, kIntType};                      // ATTR_VARIANT_PACK_UNIQUE_IDS
constexpr Pointers kAddresses{1001, kPointerType};        // ATTR_VARIANT_PACK_DATA_POINTERS
constexpr Pointers kWorkspace{1003, kPointerType};        // ATTR_VARIANT_PACK_WORKSPACE
constexpr Descriptors kEngineGraph{1300, kDescriptorType};  // ATTR_ENGINE_OPERATION_GRAPH
constexpr Ints kEngineIndex{1301, kIntType};                // ATTR_ENGINE_GLOBAL_INDEX
constexpr Enums kNumericalNotes{1303, kNumericalType};      // ATTR_ENGINE_NUMERICAL_NOTE
constexpr Enums kBehaviorNotes{1305, kBehaviorType};        // ATTR_ENGINE_BEHAVIOR_NOTE

// A convolution's own attributes are six in a row: alpha, beta, the geometry, the weights, the
// larger tensor and the smaller one.
enum FirstField {
  kForwardFields = 700,   // ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA
  kBackwardFields = 706,  // ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA
};

// cuDNN has refused a call. Another engine may still work.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

size_t version();

// Belongs to the device that was current when it was made.
using Handle = std::shared_ptr<void>;
Handle make_handle(void* stream);

// A shared reference to a descriptor. It keeps those alive that were set as its attributes.
class Descriptor {
 public:
  explicit Descriptor(Kind kind);

  template <class T>
  Descriptor& set(Field<T> field, const std::vector<T>& values) {
    write(field.name, field.type, values.size(), values.data());
    return *this;
  }
  Descriptor& set(Descriptors field, const std::vector<Descriptor>& values);
  Descriptor& finish();

  template <class T>
  std::vector<T> get(Field<T> field, int most = 1) const {
    std::vector<T> values(most);
    values.resize(read(field.name, field.type, most, values.data()));
    return values;
  }
  std::vector<Descriptor> get(Descriptors field, Kind kind, int most = 1) const;
  std::vector<char> get_text(Field<char> field) const;

  // Queues this plan on the handle's stream.
  void execute(const Handle& handle, const Descriptor& pointers) const;

 private:
  struct Owned;
  void write(int name, Type type, int64_t count, const void* values);
  int64_t read(int name, Type type, int64_t most, void* values) const;

  std::shared_ptr<Owned> owned_;
};

}  // namespace unpool::cudnn
