// The form of the product for a weight that is stored as [k, n]. A vector holds one term of neighbouring sums, so a
// block of the weight is read along its rows, and its products are added to y.

#pragma once

#include "vectors.h"

#define BLOCK_VECTORS 4
#define BLOCK_COLUMNS (BLOCK_VECTORS * LANES)
#define BLOCK_TERMS 16
#define BLOCK_ROWS (LANES == 16 ? 6 : 2)  // of x, whose sums fit the registers beside a row of the block

typedef struct {
    const float *w;
    int64_t stride, terms, count;  // only `count` columns are stored, but all can be read
    uintptr_t next;                // The block of the next terms is fetched during the sums. It needn't exist.
    int64_t next_stride_bytes, n, k;
} Block;

INLINE void add_block(const int rows, const Block *block, const float *x, float *y, int fetches) {
    vector sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    for (int64_t i = 0; i < block->terms; i++) {
        vector terms[BLOCK_VECTORS];
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) terms[v] = loaded(block->w + i * block->stride + v * LANES);
        if (fetches)
            UNROLLED for (int at = 0; at < 4 * BLOCK_COLUMNS; at += 64)
                __builtin_prefetch((const void *)(block->next + i * block->next_stride_bytes + at), 0, 2);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) sums[r][v] += terms[v] * x[r * block->k + i];
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        float *to = y + r * block->n, partial[BLOCK_COLUMNS];
        if (block->count == BLOCK_COLUMNS) {
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) *(vector *)(to + v * LANES) += sums[r][v];
        } else {
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) *(vector *)(partial + v * LANES) = sums[r][v];
            for (int64_t c = 0; c < block->count; c++) to[c] += partial[c];
        }
    }
}

static void multiply_block(const Block *block, const float *x, int64_t left, float *y) {
    for (int fetches = 1; left; fetches = 0) {
        const int64_t rows = left >= BLOCK_ROWS ? BLOCK_ROWS : left >= 4 ? 4 : least(left, 2);
        if (rows == BLOCK_ROWS) add_block(BLOCK_ROWS, block, x, y, fetches);
        else if (BLOCK_ROWS > 4 && rows == 4) add_block(4, block, x, y, fetches);
        else if (rows == 2) add_block(2, block, x, y, fetches);
        else add_block(1, block, x, y, fetches);
        left -= rows, x += rows * block->k, y += rows * block->n;
    }
}
