/* The C API of the unpool kernels. The runtime adapters and the Python package use nothing else.
 *
 * A function that returns `const char*` returns NULL on success, or else a message that names the
 * operator and the cause. The message is valid until the calling thread's next call.
 * A node is immutable, so any number of threads may use it at once. */
#ifndef UNPOOL_H
#define UNPOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define UNPOOL_DOMAIN "ai.unpool"
#define UNPOOL_OPSET 1
#define UNPOOL_MAX_RANK 8
#define UNPOOL_MAX_PORTS 20

/* Element types, numbered as in ONNX. */
enum unpool_dtype {
  UNPOOL_FLOAT32 = 1,
  UNPOOL_UINT8 = 2,
  UNPOOL_INT8 = 3,
  UNPOOL_INT16 = 5,
  UNPOOL_INT32 = 6,
  UNPOOL_INT64 = 7,
  UNPOOL_FLOAT16 = 10,
  UNPOOL_FLOAT64 = 11,
  UNPOOL_BFLOAT16 = 16
};

/* ---- The operator table ---- */

enum unpool_role {
  UNPOOL_VALUES,      /* data, in the type of input 0 */
  UNPOOL_INDICES,     /* int64 positions within one plane; with the attribute `compact`, codes */
  UNPOOL_CODES,       /* positions within a window, a byte each, packed into the port's type */
  UNPOOL_SIZE,        /* int64 [spatial_rank] in host memory; optional */
  UNPOOL_BIAS,        /* one value per channel, in the type of input 0 */
  UNPOOL_COEFFICIENTS /* float32 [1 or batch, 3, channels]: scale, shift and slope */
};

enum unpool_op_kind {
  UNPOOL_PLAIN,   /* Export and conversion write it. Only its last input can be optional. */
  UNPOOL_FUSED,   /* Graph optimisation writes it, for ONNX Runtime only. */
  UNPOOL_RETIRED, /* Nothing writes it any more, but stored graphs and engines hold it. */
  UNPOOL_SESSION  /* Only `unpool.session` makes it, in memory. It may change in any release. */
};

typedef struct {
  const char* name;
  int32_t role;
  int32_t dtype;    /* 0: the type of input 0 */
  int32_t optional; /* leave it out of the end of a list, or else give it the dtype 0 */
} unpool_port;

enum unpool_attribute_kind { UNPOOL_INT, UNPOOL_INTS, UNPOOL_FLOATS };

typedef struct {
  const char* name;
  int32_t kind;
  const char* doc;
} unpool_attribute_info;

typedef struct {
  const char* name;
  const char* doc;
  const unpool_port* inputs;
  const unpool_port* outputs;
  const unpool_attribute_info* attributes;
  const int32_t* dtypes; /* the types that input 0 may have */
  int32_t input_count, output_count, attribute_count, dtype_count;
  int32_t kind;
  int32_t in_place; /* Output 0 should have the memory of input 0. Otherwise that is copied. */
} unpool_op_info;

/* Entry `index` of the table, or NULL past its end. */
const unpool_op_info* unpool_op(int32_t index);

/* The GPU architectures that this build has code for; empty when it has only CPU kernels. */
const char* unpool_cuda_architectures(void);

/* The instruction set of the CPU kernels in use: "baseline", "avx2" or "avx512". */
const char* unpool_cpu_instructions(void);

/* The name of the current CUDA device, or NULL where none can be used. */
const char* unpool_cuda_device(void);

/* The CUDA toolkit that built the kernels, as 1000 * major + 10 * minor; 0 without them. */
int32_t unpool_cuda_version(void);

/* Runs a kernel on the current CUDA device, and gives the cause if that fails. */
const char* unpool_cuda_test(void);

/* ---- Nodes: an operator with its attributes ---- */

/* Integers travel as doubles too. One that is fractional or does not fit 32 bits is refused. */
typedef struct {
  const char* name;
  const double* values;
  int32_t count;
} unpool_attribute;

typedef struct unpool_node unpool_node;

const char* unpool_create(const char* op, const unpool_attribute* attributes, int32_t count,
                          unpool_node** node);
void unpool_destroy(unpool_node* node);
int32_t unpool_output_count(const unpool_node* node);

/* One output axis: floor((a * n + b) / c), with c > 0. n is dimension `axis` of input `input`, or,
 * where that input's role is UNPOOL_SIZE, its value number `axis`. a = 0 makes a constant. */
typedef struct {
  int32_t input, axis;
  int64_t a, b, c;
} unpool_axis_rule;

/* The rule at a known n. */
int64_t unpool_axis_size(const unpool_axis_rule* rule, int64_t n);

/* The rank of one output, where input 0 has rank `rank`. Only coefficients have another one. */
int32_t unpool_output_rank(const unpool_node* node, int32_t output, int32_t rank);

/* Fills one rule for each axis of one output. `rank` is that of input 0. `input_count` includes the
 * size input where the node has one. */
const char* unpool_shape_rules(const unpool_node* node, int32_t output, int32_t rank,
                               int32_t input_count, unpool_axis_rule* rules);

/* ---- Running ---- */

/* Dense and row-major. `data` need only be aligned to its element. */
typedef struct {
  void* data;
  int32_t dtype, rank;
  int64_t shape[UNPOOL_MAX_RANK];
} unpool_tensor;

/* Checks the inputs and gives each output its type and shape. Reads the data of a size input only.
 */
const char* unpool_infer(const unpool_node* node, const unpool_tensor* inputs, int32_t input_count,
                         unpool_tensor* outputs);

/* Checks the types and shapes as unpool_run does, and gives the bytes of device scratch memory that
 * a CUDA run needs. They suffice for all smaller tensors too. Reads no data. */
const char* unpool_workspace_size(const unpool_node* node, const unpool_tensor* inputs,
                                  int32_t input_count, const unpool_tensor* outputs, size_t* bytes);

/* Scratch bytes that suffice whenever input 0 and output 0 have at most these many elements. */
size_t unpool_workspace_bound(const unpool_node* node, int64_t x_count, int64_t y_count);

typedef struct {
  int32_t cuda; /* 0: host memory. 1: memory of the current CUDA device. */
  /* The UNPOOL_VALUES tensors, described as [N, C, spatial...], are stored [N, spatial..., C].
   * Indices and codes are stored as described. This is how TensorRT passes its HWC formats. */
  int32_t stored_channels_last;
  int32_t ignore_faults; /* CUDA: skip a bad index without recording it, for timing runs */
  void* stream;          /* CUDA */
  void* workspace;       /* CUDA: unpool_workspace_size bytes, aligned to 4 */
  /* CPU: calls task(argument, i) for each i below count, and returns when all are done.
   * With NULL the library uses threads of its own. */
  void (*parallel_for)(void* pool, void (*task)(void*, size_t), void* argument, size_t count);
  void* pool;
} unpool_context;

/* Sizes come from `outputs`, so a size input is not read and may be left out. A CUDA run neither
 * allocates nor synchronises, but for a Convolution's first run at each size. */
const char* unpool_run(const unpool_node* node, const unpool_tensor* inputs, int32_t input_count,
                       const unpool_tensor* outputs, const unpool_context* context);

/* A run that is made again and again with new addresses. */
typedef struct {
  const unpool_node* node;
  const unpool_tensor *inputs, *outputs; /* without data */
  int32_t input_count;
} unpool_call;

/* unpool_run with two arguments, for a caller to whom each one costs time. `words` holds the
 * context's `cuda`, `stream` and `workspace`, then the address of each input and output in order.
 * Absent inputs and a size input have none. */
const char* unpool_run_at(const unpool_call* call, void* const* words);

/* ---- Bad indices on a GPU ----
 *
 * A CUDA run returns before its kernels meet a bad index, so it cannot fail for one. Instead its
 * whole output becomes NaN, or zero for an integer type, and a fault is recorded for the thread
 * that launched it. No other run is affected. Each shared library exports the functions for faults
 * and watches, and keeps its own. */

/* Once the stream is idle, gives the message of this thread's fault, or that of the watch in use,
 * and clears it. `any_thread` also takes the faults of all other threads, but of no other watch. */
const char* unpool_take_fault(int32_t any_thread);

/* A watch collects the faults of the runs that a thread launches while it uses the watch. Its user
 * promises to take them, so those runs skip the small kernel that overwrites an invalid output.
 *
 * A CUDA graph that is captured meanwhile reports to the watch only with `replays_graphs`. It then
 * does so at every replay, on any thread, and the watch must outlive it. Without CUDA kernels the
 * result is NULL, which the other two functions accept. */
typedef struct unpool_watch unpool_watch;
unpool_watch* unpool_create_watch(int32_t replays_graphs);
void unpool_destroy_watch(unpool_watch* watch);
/* Clears the watch, and makes this thread use it until a call with NULL. One thread at a time. */
void unpool_use_watch(unpool_watch* watch);

/* Waits for the stream, unless it is being captured, and then takes this thread's fault. */
const char* unpool_synchronize(void* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
