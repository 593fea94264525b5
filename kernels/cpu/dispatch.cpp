#include "cpu/dispatch.h"

#include <cstdlib>

#define UNPOOL_VECTOR_BYTES 16
#define UNPOOL_VECTOR_KERNELS kBaseline
#include "cpu/vector/kernels.h"

namespace unpool::cpu {

const VectorKernels& vector_kernels() {
  static const VectorKernels& chosen = []() -> const VectorKernels& {
#ifdef UNPOOL_X86_TARGETS
    // UNPOOL_CPU=baseline or avx2 holds back newer instructions, so that one machine tests them
    // all.
    const char* limit = std::getenv("UNPOOL_CPU");
    auto stops_at = [&](const char* name) { return limit && !std::strcmp(limit, name); };
    if (!stops_at("baseline") && __builtin_cpu_supports("avx2")) {
      bool avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq");
      return avx512 && !stops_at("avx2") ? kAvx512 : kAvx2;
    }
#endif
    return kBaseline;
  }();
  return chosen;
}

void max_pool(const Job& job, const Windows& windows, const Device& device) {
  vector_kernels().max_pool(job, windows, device);
}

void remap(const Job& job, const SourceTable& table, const Device& device) {
  vector_kernels().remap(job, table, device);
}

void fused_pass(const FusedJob& job, const Device& device) {
  vector_kernels().fused_pass(job, device);
}

}  // namespace unpool::cpu

const char* unpool_cpu_instructions() {
#ifdef UNPOOL_X86_TARGETS
  if (&unpool::cpu::vector_kernels() == &unpool::cpu::kAvx512) return "avx512";
  if (&unpool::cpu::vector_kernels() == &unpool::cpu::kAvx2) return "avx2";
#endif
  return "baseline";
}
