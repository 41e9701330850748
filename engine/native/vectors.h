/* The machine's widest float vector, and the one matrix product that all kernels are made of. */

#pragma once

#include <omp.h>
#include <stdbool.h>
#include <stdint.h>

/* ROWS by VECTORS sums, one row of the panel and one broadcast fill the registers. */
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
#include <immintrin.h>
enum { LANES = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { ROWS = 6, PANEL = LANES * VECTORS, CACHE_LINE = 64 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8") for
#define ALIGNED __attribute__((aligned(CACHE_LINE)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOG2_E 1.4426950408889634f
#define LEAST_POWER -100.0f /* Smaller powers of two count as 0, which keeps slow denormal numbers away. */

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)(((ints)yes & mask) | ((ints)no & ~mask)); }

#if defined(__AVX512F__) /* It has one instruction for each of these. */
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats rounded(floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE floats scaled(floats x, floats power) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, splat(LEAST_POWER), _CMP_NLT_UQ), x, power);
}
#else
#define ROUNDER 0x1.8p23f /* Adding it leaves the nearest whole number in the low bits. */
#if defined(__AVX__)
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
#else
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
#endif
INLINE floats rounded(floats x) { return x + ROUNDER - ROUNDER; }
INLINE floats scaled(floats x, floats power) {
    return choose(power < LEAST_POWER, splat(0), x * (floats)(((bits)(power + ROUNDER) + 127) << 23));
}
#endif

/* 2^x for x up to 126, within about two units in the last place. */
INLINE floats power_of_two(floats x) {
    const floats whole = rounded(x), rest = x - whole;
    floats series = splat(1.540353e-4f); /* Taylor's: ln(2)^n / n! */
    series = series * rest + 1.3333558e-3f;
    series = series * rest + 9.6181291e-3f;
    series = series * rest + 5.5504109e-2f;
    series = series * rest + 2.4022651e-1f;
    series = series * rest + 6.9314718e-1f;
    return scaled(series * rest + 1.0f, whole);
}

/* 1 / (1 + e^-x) */
INLINE floats sigmoid(floats x) { return 1.0f / (1.0f + power_of_two(larger(splat(-87), x) * -LOG2_E)); }

/* The nearest bfloat16 number. */
INLINE uint16_t narrowed(float value) {
    uint32_t raw;
    __builtin_memcpy(&raw, &value, sizeof raw);
    return value != value ? 0x7FC0 : (raw + 0x7FFF + (raw >> 16 & 1)) >> 16;
}

/* How a product's numbers lie in words of 32 bits.
 *
 * WHOLE: one float32 each. HALVED: the right side has only the upper 16 bits of each number, two vectors in one.
 * PAIRED: both sides have the bfloat16 numbers of two steps, for a processor that multiplies those twice as fast.
 */
typedef enum { WHOLE, HALVED, PAIRED } Layout;

#if defined(__AVX512BF16__)
#define CAN_PAIR 1
#else
#define CAN_PAIR 0
#endif

INLINE floats add_product(floats sum, floats a, floats b, const Layout layout) {
#if CAN_PAIR
    if (layout == PAIRED) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
    return sum + a * b;
}

/* Up to ROWS rows of a matrix, anywhere in memory. */
typedef struct {
    const float *first;
    int64_t count, row_stride, column_stride;
} Rows;

/* Memory that is needed next, fetched a little with each step of a product. */
typedef struct {
    const char *from;
    int64_t stride;
} Ahead;

/* sums[row] += left[row][k] * panel[k] for each k below depth, in `height` rows of so many `vectors`.
 *
 * Depth and strides count words. Missing rows repeat the last.
 */
INLINE void multiply(floats sums[ROWS][VECTORS], Rows left, const void *panel, int64_t depth, Ahead ahead,
                     const int height, const int vectors, const Layout layout) {
    const uint32_t *rows[ROWS];
    UNROLLED (int row = 0; row < height; row++)
        rows[row] = (const uint32_t *)left.first + MIN(row, left.count - 1) * left.row_stride;
    const bits *stored = panel;
    for (int64_t k = 0; k < depth; k++, stored += layout == HALVED ? VECTORS / 2 : VECTORS) {
        __builtin_prefetch(ahead.from + k * ahead.stride, 0, 2);
        floats right[VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) {
            if (layout != HALVED) right[v] = (floats)stored[v];
            else if (v % 2) right[v] = (floats)(stored[v / 2] & 0xFFFF0000);
            else right[v] = (floats)(stored[v / 2] << 16);
        }
        UNROLLED (int row = 0; row < height; row++) {
            floats factor = (floats)(rows[row][k * left.column_stride] | (bits){0});
            UNROLLED (int v = 0; v < vectors; v++) sums[row][v] = add_product(sums[row][v], factor, right[v], layout);
        }
    }
}
