// The packed form of the product, for tens of rows. A panel is some rows of x, transposed, so that a vector holds one
// term of many sums. No sum then runs across lanes, and each number of the weight is loaded once for a whole panel.

#pragma once

#include "vectors.h"

#define PANEL_ROWS (2 * LANES)
#define PANEL_COLUMNS (LANES == 16 ? 8 : 4)  // the sums fill half of the registers
#define TERMS_A_FETCH 2

// The same choice from each quad of two vectors. The second one's lanes count from LANES.
#define QUAD(at, i, j, k, l) at + i, at + j, at + k, at + l
#if LANES == 16
#define QUADS(...) QUAD(0, __VA_ARGS__), QUAD(4, __VA_ARGS__), QUAD(8, __VA_ARGS__), QUAD(12, __VA_ARGS__)
#elif LANES == 8
#define QUADS(...) QUAD(0, __VA_ARGS__), QUAD(4, __VA_ARGS__)
#else
#define QUADS(...) QUAD(0, __VA_ARGS__)
#endif
#ifdef __clang__
#define MIXED(a, b, ...) __builtin_shufflevector(a, b, QUADS(__VA_ARGS__))
#else
typedef int32_t Lanes __attribute__((vector_size(4 * LANES)));
#define MIXED(a, b, ...) __builtin_shuffle(a, b, (Lanes){QUADS(__VA_ARGS__)})
#endif

// Writes four vectors as LANES rows of four numbers.
INLINE void store_transposed(const vector v[4], float *to, int64_t stride) {
    const vector a = MIXED(v[0], v[1], 0, LANES, 1, LANES + 1), b = MIXED(v[0], v[1], 2, LANES + 2, 3, LANES + 3);
    const vector c = MIXED(v[2], v[3], 0, LANES, 1, LANES + 1), d = MIXED(v[2], v[3], 2, LANES + 2, 3, LANES + 3);
    const Quads rows[4] = {
        {MIXED(a, c, 0, 1, LANES, LANES + 1)},
        {MIXED(a, c, 2, 3, LANES + 2, LANES + 3)},
        {MIXED(b, d, 0, 1, LANES, LANES + 1)},
        {MIXED(b, d, 2, 3, LANES + 2, LANES + 3)},
    };
    UNROLLED for (int part = 0; part < LANES / 4; part++)
        UNROLLED for (int r = 0; r < 4; r++) memcpy(to + (4 * part + r) * stride, &rows[r].parts[part], sizeof(quad));
}

// The last row fills the rest of its vector, since stray subnormals there would be slow.
static void pack_panel(const float *x, int64_t rows, int64_t k, float *panel) {
    const int64_t filled = LANES * ceil_div(rows, LANES);
    int64_t i = 0;
    for (; i + LANES <= k; i += LANES)
        for (int64_t row = 0; row < filled; row += 4) {
            vector terms[4];
            UNROLLED for (int r = 0; r < 4; r++) terms[r] = loaded(x + least(row + r, rows - 1) * k + i);
            store_transposed(terms, panel + i * PANEL_ROWS + row, PANEL_ROWS);
        }
    for (; i < k; i++)
        for (int64_t row = 0; row < filled; row++) panel[i * PANEL_ROWS + row] = x[least(row, rows - 1) * k + i];
}

typedef vector Sums[2][PANEL_COLUMNS];

INLINE void add_term(const int vectors, const float *panel, const float *const w[], int64_t i, Sums sums) {
    vector factors[2];
    UNROLLED for (int v = 0; v < vectors; v++) factors[v] = loaded(panel + i * PANEL_ROWS + v * LANES);
    UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[v][c] += w[c][i] * factors[v];
}

INLINE void store_sums(const int vectors, const Columns *columns, Sums sums, int64_t rows, float *y) {
    float partial[PANEL_ROWS * PANEL_COLUMNS];
    const int is_whole = rows == vectors * LANES && columns->count == PANEL_COLUMNS;
    float *to = is_whole ? y : partial;
    const int64_t stride = is_whole ? columns->n : PANEL_COLUMNS;
    UNROLLED for (int v = 0; v < vectors; v++) {
        UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++) sums[v][c] = sums[v][c] * columns->scale + columns->bias[c];
        UNROLLED for (int c = 0; c < PANEL_COLUMNS; c += 4)
            store_transposed(sums[v] + c, to + v * LANES * stride + c, stride);
    }
    for (int64_t r = 0; !is_whole && r < rows; r++) {
        const float *from = partial + r * PANEL_COLUMNS;
        if (columns->count == PANEL_COLUMNS) memcpy(y + r * columns->n, from, sizeof(float) * PANEL_COLUMNS);
        else memcpy(y + r * columns->n, from, sizeof(float) * columns->count);
    }
}

// It fetches `fetched` bytes from `ahead` for each term.
INLINE void multiply_panel(
    const int vectors, const Columns *columns, const float *panel, int64_t rows, float *y, uintptr_t ahead,
    int64_t fetched
) {
    Sums sums = {0};
    int64_t i = 0;
    for (; i + TERMS_A_FETCH <= columns->k; i += TERMS_A_FETCH) {
        __builtin_prefetch((const void *)(ahead + fetched * i), 0, 2);
        UNROLLED for (int j = 0; j < TERMS_A_FETCH; j++) add_term(vectors, panel, columns->w, i + j, sums);
    }
    for (; i < columns->k; i++) add_term(vectors, panel, columns->w, i, sums);
    store_sums(vectors, columns, sums, rows, y);
}

static void multiply_panels(const Columns *columns, const float *panel, int64_t left, float *y) {
    const int64_t k = columns->k, fetched = ceil_div(columns->next_bytes, k * ceil_div(left, PANEL_ROWS));
    for (uintptr_t ahead = columns->next; left > 0; left -= PANEL_ROWS, ahead += fetched * k) {
        if (left > LANES) multiply_panel(2, columns, panel, least(PANEL_ROWS, left), y, ahead, fetched);
        else multiply_panel(1, columns, panel, left, y, ahead, fetched);
        panel += PANEL_ROWS * k, y += PANEL_ROWS * columns->n;
    }
}
