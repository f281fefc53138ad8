// The timers' own kernels. NVRTC builds this file on first use, so it includes no headers.
// Every scalar is 64 bits wide, which is how the launcher passes a Python int.

typedef unsigned long long u64;

__device__ __forceinline__ u64 now_ns() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

extern "C" __global__ void disttune_delay(u64 duration_ns) {
  const u64 start = now_ns();
  while (now_ns() - start < duration_ns) {
  }
}

// Lives in pinned host memory. gate.py has the same layout.
struct Signals {
  u64 released;  // written by the host: gates up to this ticket may open
  u64 reached;   // the last gate that the device came to
  u64 expired;   // the last gate that gave up waiting
};

// Holds the stream until the host has queued what follows. The limit keeps a host that waits for
// the stream from deadlocking with it.
extern "C" __global__ void disttune_gate(volatile Signals* signals, u64 ticket, u64 limit_ns) {
  const u64 start = now_ns();
  signals->reached = ticket;
  while (signals->released < ticket) {
    if (now_ns() - start >= limit_ns) {
      signals->expired = ticket;
      break;
    }
  }
  __threadfence_system();
}

// Evicts L2 by reading. Writing would leave dirty lines, whose write-back the timed kernel pays for.
extern "C" __global__ void disttune_flush(uint4* buffer, u64 count) {
  const u64 stride = (u64)gridDim.x * blockDim.x;
  unsigned folded = 0;
#pragma unroll 4
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const uint4 v = __ldcg(buffer + i);
    folded ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  // Almost never true, and harmless if it is, but the compiler has to keep the loads.
  if (folded == 0x9e3779b9u) buffer->x = 0;
}
