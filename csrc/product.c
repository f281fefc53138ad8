// y = scale * (x @ weight.T) + bias on the CPU, for few rows. A BLAS first packs the weight, which then costs as much
// as the product. This reads it once, in place, and sums in float32 in an order that doesn't depend on the threads.

#include "product.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// 12 sums and 4 operands fill the 16 registers of AVX2.
#define ROWS 3
#define COLUMNS 4
#define LINE_COLUMNS 16          // of y, in a cache line
#define FETCHED 4                // bytes of the next columns for each term of these, so memory works during the sums
#define BAND_BYTES (256 << 10)   // of x, which stays in L2 while the weight goes by
#define TASK_BYTES (128 << 10)   // of the weight, the least that pays for handing a task out
#define TASKS_A_THREAD 8         // so that a thread that is held up delays little
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 4")
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16)));

static const int64_t ITEM_BYTES[] = {4, 2, 2, 1};

typedef struct {
    Call call;
    const float *x, *bias;
    int64_t band_rows, bands, strip_columns, strips;
    float *scratch;
    _Alignas(64) atomic_llong next_task;
} Job;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// No float32 subnormal arises on the way: those are slow, and torch may have them flushed.
INLINE float from_small(int32_t bits, int width, int mantissa, int bias, int32_t first_special) {
    int32_t magnitude = bits & ((1 << (width - 1)) - 1);
    int32_t is_subnormal = magnitude < (1 << mantissa);
    uint32_t normal = (magnitude << (23 - mantissa)) + ((127 - bias + is_subnormal) << 23);
    normal |= -(magnitude >= first_special) & 0x7f800000;
    float value = from_bits(normal) - from_bits(-is_subnormal & ((128 - bias) << 23));
    memcpy(&normal, &value, sizeof value);
    return from_bits(normal | ((uint32_t)bits & 0x80000000));
}

static void widen(int64_t type, const void *restrict source, float *restrict to, int64_t count) {
    if (type == BFLOAT16)
        for (int64_t i = 0; i < count; i++) to[i] = from_bits((uint32_t)((const uint16_t *)source)[i] << 16);
    else if (type == FLOAT16)
        for (int64_t i = 0; i < count; i++) to[i] = from_small(((const int16_t *)source)[i], 16, 10, 15, 0x7c00);
    else
        for (int64_t i = 0; i < count; i++) to[i] = from_small(((const int8_t *)source)[i], 8, 3, 7, 0x7f);
}

INLINE quad folded(vector sums) {
    union { vector whole; quad parts[LANES / 4]; } split = {sums};
    UNROLLED for (int i = 1; i < LANES / 4; i++) split.parts[0] += split.parts[i];
    return split.parts[0];
}

INLINE quad pair_sums(quad a, quad b) { return (quad){a[0], a[2], b[0], b[2]} + (quad){a[1], a[3], b[1], b[3]}; }

INLINE vector loaded(const float *from) {
    vector value = *(const vector *)from;
#ifdef __x86_64__
    __asm__("" : "+v"(value));  // or GCC loads it again for each product
#endif
    return value;
}

// Meanwhile it fetches `FETCHED * k` bytes from `ahead`, which needn't be valid.
INLINE void tile(const int rows, const float *x, const float *const w[], int64_t k, uintptr_t ahead, quad totals[]) {
    vector sums[ROWS][COLUMNS] = {0};
    int64_t i = 0;
    for (; i + LANES <= k; i += LANES) {
        vector factors[ROWS];
        __builtin_prefetch((const void *)(ahead + FETCHED * i), 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) factors[r] = loaded(x + r * k + i);
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            vector terms = loaded(w[c] + i);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][c] += terms * factors[r];
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vector *own = sums[r];
        totals[r] = pair_sums(pair_sums(folded(own[0]), folded(own[1])), pair_sums(folded(own[2]), folded(own[3])));
    }
    for (; i < k; i++) {
        quad terms = {w[0][i], w[1][i], w[2][i], w[3][i]};
        UNROLLED for (int r = 0; r < rows; r++) totals[r] += terms * x[r * k + i];
    }
}

// Up to four columns of the result, from `row` to `end`. Rows count through the batch.
static void multiply_columns(
    const Job *job, const char *weight, int64_t column, int64_t row, int64_t end, float *wide
) {
    const int64_t type = job->call.type, n = job->call.n, k = job->call.k, columns = least(COLUMNS, n - column);
    const float *w[COLUMNS];
    quad bias = {0};
    for (int64_t c = 0; c < columns; c++) {
        const char *source = weight + (column + c) * job->call.row_stride * ITEM_BYTES[type];
        if (type != FLOAT32) widen(type, source, wide + c * k, k);
        w[c] = type == FLOAT32 ? (const float *)source : wide + c * k;
        if (job->bias) bias[c] = job->bias[column + c];
    }
    for (int64_t c = columns; c < COLUMNS; c++) w[c] = w[0];

    const int64_t step = COLUMNS * job->call.row_stride * ITEM_BYTES[type];
    const uintptr_t next = (uintptr_t)weight + (column / COLUMNS + 1) * step;
    for (int64_t fetched = 0; row < end; fetched += FETCHED * k) {
        const uintptr_t ahead = fetched < step ? next + fetched : next;
        const int64_t rows = end - row == 4 ? 2 : least(ROWS, end - row);  // one row alone leaves units idle
        quad totals[ROWS];
        if (rows == 3) tile(3, job->x + row * k, w, k, ahead, totals);
        else if (rows == 2) tile(2, job->x + row * k, w, k, ahead, totals);
        else tile(1, job->x + row * k, w, k, ahead, totals);
        for (int64_t r = 0; r < rows; r++, row++) {
            quad result = totals[r] * (float)job->call.scale + bias;
            float *y = job->call.y + row * n + column;
            if (columns == COLUMNS) memcpy(y, &result, sizeof result);
            else for (int64_t c = 0; c < columns; c++) y[c] = result[c];
        }
    }
}

// Each thread starts with a task of its own: the shared counter costs microseconds when many ask at once.
static void work(Job *job, int64_t thread, int64_t threads) {
    const Call *call = &job->call;
    float *wide = job->scratch ? job->scratch + thread * COLUMNS * call->k : NULL;
    const int64_t tasks = call->batch * job->bands * job->strips;
    for (int64_t task = thread; task < tasks; task = tasks > threads ? threads + job->next_task++ : tasks) {
        int64_t matrix = task / job->strips / job->bands, band = task / job->strips % job->bands;
        int64_t first_row = matrix * call->m + band * job->band_rows;
        int64_t end_row = least(first_row + job->band_rows, (matrix + 1) * call->m);
        int64_t first = task % job->strips * job->strip_columns, end = least(first + job->strip_columns, call->n);
        const char *weight = call->weight + matrix * call->batch_stride * ITEM_BYTES[call->type];
        for (int64_t column = first; column < end; column += COLUMNS)
            multiply_columns(job, weight, column, first_row, end_row, wide);
    }
}

static void work_in_team(void *argument) {
    Job *job = argument;
    work(job, job->call.team->member(), job->call.team->size());
}

int disttune_product(const Call *call) {
    Job job = {.call = *call};
    const int64_t m = call->m, n = call->n, k = call->k, x_count = call->batch * m * k;
    if (!x_count || !n || !call->x || !call->weight || !call->y) return NO_OPERAND;

    // All threads or one: OpenMP ends those that a team leaves out, and torch's next op would have to start them again.
    const double worthwhile = 4.0 * call->batch * n * k * ceil_div(m, ROWS) / TASK_BYTES;
    const int64_t threads = call->team && worthwhile >= 1 ? call->threads : 1;
    const int64_t tasks = threads * least(worthwhile / threads + 1, TASKS_A_THREAD);
    job.band_rows = ROWS * ceil_div(m, ROWS * ceil_div(4 * m * k, BAND_BYTES));
    job.bands = ceil_div(m, job.band_rows);
    // Threads share no cache line of y, unless that would leave some of them without work.
    const int64_t all_bands = call->batch * job.bands;
    if (all_bands * ceil_div(n, LINE_COLUMNS) < threads)
        job.strip_columns = COLUMNS * ceil_div(n, COLUMNS * ceil_div(threads, all_bands));
    else job.strip_columns = LINE_COLUMNS * ceil_div(n, LINE_COLUMNS * ceil_div(tasks, all_bands));
    job.strips = ceil_div(n, job.strip_columns);

    float *widened = NULL;
    job.x = (const float *)call->x, job.bias = (const float *)call->bias;
    if (call->type != FLOAT32) {
        if (!(widened = malloc(sizeof(float) * (x_count + threads * COLUMNS * k + n)))) return NO_MEMORY;
        widen(call->type, call->x, widened, x_count);
        job.x = widened, job.scratch = widened + x_count;
        float *bias = job.scratch + threads * COLUMNS * k;
        if (call->bias) widen(call->type, call->bias, bias, n), job.bias = bias;
    }
    if (threads > 1) call->team->run(work_in_team, &job, threads, 0);
    else work(&job, 0, 1);
    free(widened);
    return DONE;
}

int disttune_evict(char *start, int64_t bytes) {
#ifdef __CLFLUSHOPT__
    for (int64_t i = 0; i < bytes; i += 64) __builtin_ia32_clflushopt(start + i);
    __builtin_ia32_mfence();
    return 1;
#else
    (void)start, (void)bytes;
    return 0;
#endif
}
