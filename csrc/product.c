// y = scale * (x @ weight.T) + bias on the CPU, for few rows. A BLAS first packs the weight, which then costs as much
// as the product. This reads it once, in place, and sums in float32 in an order that doesn't depend on the threads.

#include "product.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "blocks.h"
#include "dots.h"
#include "panels.h"

#define LINE_BYTES 64
#define LINE_COLUMNS 16          // of y, in a cache line
#define BAND_BYTES (256 << 10)   // of x, which stays in L2 while the weight goes by
#define TASK_BYTES (128 << 10)   // of the weight, the least that pays for handing a task out
#define TASKS_A_THREAD 8         // so that a thread that is held up delays little

static const int64_t ITEM_BYTES[] = {4, 2, 2, 1};

typedef struct {
    Call call;
    const float *x, *bias;
    int64_t matrix_rows;  // of x, where each matrix may be padded to whole panels
    int64_t band_rows, bands, strip_columns, strips;
    float *scratch;
    _Alignas(LINE_BYTES) atomic_llong next_task;
} Job;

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

// `wide` has room for the columns in float32, if they are of another type.
INLINE Columns columns_at(const int width, const Job *job, const char *weight, int64_t first, float *wide) {
    const int64_t type = job->call.type, n = job->call.n, k = job->call.k;
    const int64_t row_bytes = job->call.row_stride * ITEM_BYTES[type];
    Columns columns = {.scale = job->call.scale, .count = least(width, n - first), .n = n, .k = k};
    columns.next = (uintptr_t)weight + (first + width) * row_bytes, columns.next_bytes = width * row_bytes;
    for (int64_t c = 0; c < columns.count; c++) {
        const char *source = weight + (first + c) * row_bytes;
        if (type != FLOAT32) widen(type, source, wide + c * k, k);
        columns.w[c] = type == FLOAT32 ? (const float *)source : wide + c * k;
        if (job->bias) columns.bias[c] = job->bias[first + c];
    }
    for (int64_t c = columns.count; c < width; c++) columns.w[c] = columns.w[0];
    return columns;
}

// The columns from `first` to `end` of some rows of y, from a transposed weight.
static void multiply_strip(const Job *job, const float *x, int64_t rows, int64_t first, int64_t end, float *y) {
    const Call *call = &job->call;
    const int64_t item_bytes = ITEM_BYTES[call->type], row_bytes = call->row_stride * item_bytes;
    _Alignas(LINE_BYTES) float copy[BLOCK_TERMS][BLOCK_COLUMNS] = {0};
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = first; c < end; c++) y[r * call->n + c] = job->bias ? job->bias[c] : 0;
    for (int64_t term = 0; term < call->k; term += BLOCK_TERMS)
        for (int64_t column = first; column < end; column += BLOCK_COLUMNS) {
            const char *source = call->weight + term * row_bytes + column * item_bytes;
            Block block = {
                .w = (const float *)source, .stride = call->row_stride, .n = call->n, .k = call->k,
                .terms = least(BLOCK_TERMS, call->k - term), .count = least(BLOCK_COLUMNS, end - column),
                .next = (uintptr_t)source + BLOCK_TERMS * row_bytes, .next_stride_bytes = row_bytes,
            };
            if (call->type != FLOAT32 || block.count < BLOCK_COLUMNS) {
                for (int64_t i = 0; i < block.terms; i++)
                    if (call->type == FLOAT32) memcpy(copy[i], source + i * row_bytes, block.count * item_bytes);
                    else widen(call->type, source + i * row_bytes, copy[i], block.count);
                block.w = copy[0], block.stride = BLOCK_COLUMNS;
            }
            multiply_block(&block, x + term, rows, y + column);
        }
}

// A band of one matrix's rows, times a strip of its columns.
static void run_task(const Job *job, int64_t task, float *wide) {
    const Call *call = &job->call;
    const int64_t matrix = task / job->strips / job->bands, row = task / job->strips % job->bands * job->band_rows;
    const int64_t rows = least(job->band_rows, call->m - row);
    const int64_t first = task % job->strips * job->strip_columns, end = least(first + job->strip_columns, call->n);
    const char *weight = call->weight + matrix * call->batch_stride * ITEM_BYTES[call->type];
    const float *x = job->x + (matrix * job->matrix_rows + row) * call->k;
    float *y = call->y + (matrix * call->m + row) * call->n;
    if (call->is_transposed) multiply_strip(job, x, rows, first, end, y);
    else if (call->packs)
        for (int64_t column = first; column < end; column += PANEL_COLUMNS) {
            const Columns columns = columns_at(PANEL_COLUMNS, job, weight, column, wide);
            multiply_panels(&columns, x, rows, y + column);
        }
    else
        for (int64_t column = first; column < end; column += DOT_COLUMNS) {
            const Columns columns = columns_at(DOT_COLUMNS, job, weight, column, wide);
            multiply_rows(&columns, x, rows, y + column);
        }
}

// Each thread starts with a task of its own: the shared counter costs microseconds when many ask at once.
static void work(Job *job, int64_t thread, int64_t threads) {
    float *wide = job->scratch ? job->scratch + thread * MAX_COLUMNS * job->call.k : NULL;
    const int64_t tasks = job->call.batch * job->bands * job->strips;
    for (int64_t task = thread; task < tasks; task = tasks > threads ? threads + job->next_task++ : tasks)
        run_task(job, task, wide);
}

static void work_in_team(void *argument) {
    Job *job = argument;
    work(job, job->call.team->member(), job->call.team->size());
}

// Returns the number of threads to use.
static int64_t divide(Job *job) {
    const Call *call = &job->call;
    const int64_t m = call->m, n = call->n, k = call->k;
    const int64_t rows = call->packs ? PANEL_ROWS : DOT_ROWS, columns = call->packs ? PANEL_COLUMNS : DOT_COLUMNS;
    // All threads or one: OpenMP ends those that a team leaves out, and torch's next op would have to start them again.
    const double worthwhile = 4.0 * call->batch * n * k * ceil_div(m, DOT_ROWS) / TASK_BYTES;
    const int64_t threads = call->team && worthwhile >= 1 ? call->threads : 1;
    const int64_t tasks = threads * least(worthwhile / threads + 1, TASKS_A_THREAD);
    job->band_rows = rows * ceil_div(m, rows * ceil_div(4 * m * k, BAND_BYTES));
    job->bands = ceil_div(m, job->band_rows);
    // Threads share no cache line of y, unless that would leave some of them without work.
    const int64_t all_bands = call->batch * job->bands;
    if (all_bands * ceil_div(n, LINE_COLUMNS) < threads)
        job->strip_columns = columns * ceil_div(n, columns * ceil_div(threads, all_bands));
    else job->strip_columns = LINE_COLUMNS * ceil_div(n, LINE_COLUMNS * ceil_div(tasks, all_bands));
    // A transposed weight is read along its rows, in as long runs as keep a strip of y in L2.
    if (call->is_transposed) {
        const int64_t each = ceil_div(4 * least(m, job->band_rows) * n, threads * BAND_BYTES);
        job->strip_columns = BLOCK_COLUMNS * ceil_div(n, BLOCK_COLUMNS * threads * each);
    }
    job->strips = ceil_div(n, job->strip_columns);
    return threads;
}

// These two point the job at a copy of its operands, and return the memory to free. NULL if there was none.
static void *widen_operands(Job *job, int64_t threads) {
    const Call *call = &job->call;
    const int64_t x_count = call->batch * call->m * call->k, scratch_count = threads * MAX_COLUMNS * call->k;
    float *x = malloc(sizeof(float) * (x_count + scratch_count + call->n));
    if (!x) return NULL;
    float *bias = x + x_count + scratch_count;
    widen(call->type, call->x, x, x_count);
    job->x = x, job->scratch = x + x_count;
    if (call->bias) widen(call->type, call->bias, bias, call->n), job->bias = bias;
    return x;
}

static void *pack_x(Job *job) {
    const int64_t batch = job->call.batch, m = job->call.m, k = job->call.k;
    job->matrix_rows = PANEL_ROWS * ceil_div(m, PANEL_ROWS);
    char *memory = malloc(sizeof(float) * batch * job->matrix_rows * k + LINE_BYTES);
    if (!memory) return NULL;
    float *panels = (float *)(memory + -(uintptr_t)memory % LINE_BYTES);
    for (int64_t matrix = 0; matrix < batch; matrix++)
        for (int64_t row = 0; row < m; row += PANEL_ROWS) {
            float *panel = panels + (matrix * job->matrix_rows + row) * k;
            pack_panel(job->x + (matrix * m + row) * k, least(PANEL_ROWS, m - row), k, panel);
        }
    job->x = panels;
    return memory;
}

int disttune_product(const Call *call) {
    if (!call->batch || !call->m || !call->n || !call->k || !call->x || !call->weight || !call->y) return NO_OPERAND;
    Job job = {.call = *call, .x = (const float *)call->x, .bias = (const float *)call->bias, .matrix_rows = call->m};
    const int64_t threads = divide(&job);
    void *widened = NULL, *packed = NULL;
    const int has_memory = (call->type == FLOAT32 || (widened = widen_operands(&job, threads)))
        && (!call->packs || (packed = pack_x(&job)));
    if (has_memory && threads > 1) call->team->run(work_in_team, &job, threads, 0);
    else if (has_memory) work(&job, 0, 1);
    free(widened), free(packed);
    return has_memory ? DONE : NO_MEMORY;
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
