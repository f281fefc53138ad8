// What both forms of the product share: the widest vectors of the CPU, and the columns that they work on.

#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define MAX_COLUMNS 8
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16)));
typedef union {
    vector whole;
    quad parts[LANES / 4];
} Quads;

// A few rows of the weight, in float32, and so columns of y. Those past `count` repeat the first, and aren't stored.
typedef struct {
    const float *w[MAX_COLUMNS];
    float bias[MAX_COLUMNS], scale;
    int64_t count, n, k;
    uintptr_t next;  // The next columns are fetched during the sums. They needn't exist.
    int64_t next_bytes;
} Columns;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vector loaded(const float *from) {
    vector value = *(const vector *)from;
#ifdef __x86_64__
    __asm__("" : "+v"(value));  // or GCC loads it again for each product
#endif
    return value;
}
