// The plain form of the product, for a few rows: a vector holds several terms of one sum, so x is read as it is.

#pragma once

#include "vectors.h"

// 12 sums and 4 operands fill the 16 registers of AVX2.
#define DOT_ROWS 3
#define DOT_COLUMNS 4
#define FETCHED 4  // bytes of the next columns for each term of these

INLINE quad folded(vector sums) {
    Quads split = {sums};
    UNROLLED for (int i = 1; i < LANES / 4; i++) split.parts[0] += split.parts[i];
    return split.parts[0];
}

INLINE quad pair_sums(quad a, quad b) { return (quad){a[0], a[2], b[0], b[2]} + (quad){a[1], a[3], b[1], b[3]}; }

INLINE void dots(const int rows, const float *x, const float *const w[], int64_t k, uintptr_t ahead, quad totals[]) {
    vector sums[DOT_ROWS][DOT_COLUMNS] = {0};
    int64_t i = 0;
    for (; i + LANES <= k; i += LANES) {
        vector factors[DOT_ROWS];
        __builtin_prefetch((const void *)(ahead + FETCHED * i), 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) factors[r] = loaded(x + r * k + i);
        UNROLLED for (int c = 0; c < DOT_COLUMNS; c++) {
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

INLINE void multiply_rows(const Columns *columns, const float *x, int64_t left, float *y) {
    const int64_t k = columns->k;
    const quad bias = {columns->bias[0], columns->bias[1], columns->bias[2], columns->bias[3]};
    for (int64_t fetched = 0; left; fetched += FETCHED * k) {
        const uintptr_t ahead = columns->next + (fetched < columns->next_bytes ? fetched : 0);
        const int64_t rows = left == 4 ? 2 : least(DOT_ROWS, left);  // one row alone leaves units idle
        quad totals[DOT_ROWS];
        if (rows == 3) dots(3, x, columns->w, k, ahead, totals);
        else if (rows == 2) dots(2, x, columns->w, k, ahead, totals);
        else dots(1, x, columns->w, k, ahead, totals);
        for (int64_t r = 0; r < rows; r++, left--, x += k, y += columns->n) {
            quad result = totals[r] * columns->scale + bias;
            if (columns->count == DOT_COLUMNS) memcpy(y, &result, sizeof result);
            else for (int64_t c = 0; c < columns->count; c++) y[c] = result[c];
        }
    }
}
