// Messages between the blocks of a thread-block cluster, from Hopper on.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

#if __CUDA_ARCH__ >= 900
// A barrier in shared memory that counts the bytes which other blocks write there. Unlike the
// cluster's own barrier, it does not wait for the loads and stores that are under way elsewhere.
class Mailbox {
 public:
  // All threads of the cluster call this, and later `wait_until_all_are_open`.
  __device__ void open(unsigned expected_bytes) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(address_of(this)),
          "r"(expected_bytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ static void wait_until_all_are_open() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  // Writes to the place in another block's shared memory that `to` is in this one's.
  __device__ void send(unsigned block, float* to, float2 values) const {
    asm volatile(
        "{ .reg .b32 to, box;\n"
        "mapa.shared::cluster.u32 to, %0, %2;\n"
        "mapa.shared::cluster.u32 box, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [box]; "
        "}" ::"r"(address_of(to)),
        "r"(address_of(this)), "r"(block), "f"(values.x), "f"(values.y)
        : "memory");
  }

  // Returns when all the expected bytes can be read.
  __device__ void wait() const {
    for (unsigned done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;\n"
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(address_of(this))
          : "memory");
    }
  }

 private:
  __device__ static unsigned address_of(const void* shared) {
    return unsigned(__cvta_generic_to_shared(shared));
  }

  uint64_t state_;
};
#endif

}  // namespace unpool::cuda
