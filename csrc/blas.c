// The product that torch would ask of its BLAS, without the view and the dispatches on the way there. With the cold
// caches that a product leaves, those take several microseconds.

#include "product.h"

#include <string.h>

int disttune_blas_product(const Call *call, Sgemm sgemm) {
    const int m = call->m, n = call->n, k = call->k, row_stride = call->row_stride;
    if (!m || !n || !k || !call->x || !call->weight || !call->y) return NO_OPERAND;
    for (int64_t row = 0; call->bias && row < m; row++) memcpy(call->y + row * n, call->bias, sizeof(float) * n);
    // A BLAS stores by columns, so it sees y.T = weight @ x.T.
    const float alpha = call->scale, beta = call->bias ? 1 : 0;
    const float *weight = (const float *)call->weight, *x = (const float *)call->x;
    sgemm(call->is_transposed ? "n" : "t", "n", &n, &m, &k, &alpha, weight, &row_stride, x, &k, &beta, call->y, &n);
    return DONE;
}
