// The CPU products of `product.c` and `blas.c`.

#include <stdint.h>

// Torch's OpenMP: GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
typedef struct {
    void (*run)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*member)(void), (*size)(void);
} Team;

enum { DONE, NO_MEMORY, NO_OPERAND };
enum { FLOAT32, BFLOAT16, FLOAT16, E4M3 };

// x and y are contiguous, y is float32, and strides count elements.
typedef struct {
    int64_t type, batch, m, n, k, batch_stride, row_stride;
    const char *x, *weight, *bias;
    double scale;
    float *y;
    const Team *team;  // or NULL
    int64_t threads;
    int64_t packs;  // whether x is first transposed into panels
    int64_t is_transposed;  // The weight is stored as [k, n]. That takes one matrix, no scale and no packing.
} Call;

int disttune_product(const Call *call);

// As torch declares it.
typedef void (*Sgemm)(
    const char *transpose_a, const char *transpose_b, const int *m, const int *n, const int *k, const float *alpha,
    const float *a, const int *a_stride, const float *b, const int *b_stride, const float *beta, float *c,
    const int *c_stride
);

// For one float32 matrix, whose sizes fit an int, and whose rows don't overlap.
int disttune_blas_product(const Call *call, Sgemm sgemm);

// Takes memory out of every cache, for timing. Returns 0 on a CPU that has no quick way to do so.
int disttune_evict(char *start, int64_t bytes);
