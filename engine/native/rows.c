/* The work between matrix products. `models/ops.py` has the PyTorch twins. */

#include <math.h>
#include <string.h>

#include "vectors.h"

enum { PARALLEL_ROWS = 16 };

typedef struct {
    const float *weight;
    int64_t width;
    float epsilon;
} Norm;

static void normalize_row(const Norm *norm, const float *in, float *out) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < norm->width; i++) squares += in[i] * in[i];
    const float scale = 1 / sqrtf(squares / norm->width + norm->epsilon);
    for (int64_t i = 0; i < norm->width; i++) out[i] = in[i] * scale * norm->weight[i];
}

void normalize(const Norm *norm, const float *in, float *out, int64_t stride, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > PARALLEL_ROWS)
    for (int64_t row = 0; row < count; row++) normalize_row(norm, in + row * stride, out + row * stride);
}

static void rotate(float *head, const float *cos, const float *sin, int64_t half) {
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        const float first = head[i], second = head[i + half];
        head[i] = first * cos[i] - second * sin[i];
        head[i + half] = second * cos[i] + first * sin[i];
    }
}

INLINE void store(const float *head, int64_t size, void *pool, int64_t place, bool is_bfloat16) {
    if (!is_bfloat16) memcpy((float *)pool + place, head, size * sizeof(float));
    else
        for (int64_t i = 0; i < size; i++) ((uint16_t *)pool)[place + i] = narrowed(head[i]);
}

/* Each row of `heads` has a token's queries, keys and values. The pool is [KV heads, capacity, size]. */
void rotate_and_store(float *heads, int64_t stride, int64_t query_heads, int64_t kv_heads, int64_t size,
                      const Norm *query_norm, const Norm *key_norm, const float *cos, const float *sin,
                      const int64_t *slots, void *keys, void *values, int64_t capacity, int64_t is_bfloat16,
                      int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > PARALLEL_ROWS)
    for (int64_t token = 0; token < count; token++)
        for (int64_t index = 0; index < query_heads + kv_heads; index++) {
            float *head = heads + token * stride + index * size;
            const Norm *norm = index < query_heads ? query_norm : key_norm;
            if (norm) normalize_row(norm, head, head);
            rotate(head, cos + token * size, sin + token * size, size / 2);
            if (index >= query_heads) {
                const int64_t place = ((index - query_heads) * capacity + slots[token]) * size;
                store(head, size, keys, place, is_bfloat16);
                store(head + kv_heads * size, size, values, place, is_bfloat16);
            }
        }
}
