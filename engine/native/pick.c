/* From a row of logits to its token, while the row is in the cache. `decoding/picking.py` is the PyTorch twin. */

#include <float.h>
#include <math.h>
#include <string.h>

#include "vectors.h"

enum { GROUP = 256, STRETCH = 1024, CHAINS = 4, STRIDE = CHAINS * LANES, PARALLEL_NUMBERS = 1 << 17 };

typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

typedef struct {
    float temperature, top_p, min_p, repetition, presence, frequency;
    int32_t top_k, history, mask, is_scored;
    uint64_t draw;
} Choice;

typedef struct {
    const float *logits;
    const Choice *choices;
    const int16_t *histories;
    const uint32_t *masks;
    float *scratch; /* For each thread and group: its tokens, and one number more. */
    int64_t *picks;
    float *normalizers;
    int64_t rows, stride, vocabulary, mask_words, scratch_stride;
} Picking;

typedef struct {
    const float *logits;
    const int16_t *history; /* These two may be null. */
    const uint32_t *mask;
    int64_t size, mask_words;
    Choice choice;
    float inverse_repetition;
} Row;

INLINE float lane_sum(floats x) {
    typedef float quad __attribute__((vector_size(16)));
    quad quads[LANES / 4], sum = {0};
    memcpy(quads, &x, sizeof x);
    for (int index = 0; index < LANES / 4; index++) sum += quads[index];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE bool any(ints x) {
    uint64_t words[LANES / 2], found = 0;
    memcpy(words, &x, sizeof x);
    for (int word = 0; word < LANES / 2; word++) found |= words[word];
    return found;
}

INLINE ints widened(shorts x) {
#if defined(__AVX2__) && !defined(__AVX512F__) /* gcc would take four instructions. */
    return (ints)_mm256_cvtepi16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, ints);
#endif
}

/* The logits from `at` on, after penalties and mask. Those past the row's end are minus infinity. */
INLINE floats adjusted(const Row *row, int64_t at, const bool is_whole) {
    floats x = splat(-INFINITY);
    shorts counts = {0};
    if (is_whole) {
        x = *(const floats *)(row->logits + at);
        if (row->history) counts = *(const shorts *)(row->history + at);
    } else
        for (int lane = 0; lane < LANES && at + lane < row->size; lane++) {
            x[lane] = row->logits[at + lane];
            if (row->history) counts[lane] = row->history[at + lane];
        }
    if (row->history) {
        const ints seen = widened(counts);
        const floats factor = choose(x > 0, splat(row->inverse_repetition), splat(row->choice.repetition));
        x = choose(seen > 0, x * factor, x) - __builtin_convertvector(seen >> 1, floats) * row->choice.frequency;
        x -= (floats)((ints)splat(row->choice.presence) & (seen > 1));
    }
    if (row->mask) {
        static const uint32_t lane_bits[16] = {1,      2,      4,       8,       16,      32,      64,      128,
                                               1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15};
        const uint32_t word = at / 32 < row->mask_words ? row->mask[at / 32] >> at % 32 : 0;
        x = choose((*(const bits *)lane_bits & word) != 0, x, splat(-INFINITY));
    }
    return x;
}

/* The first of the best tokens, or -1 unless its logit is finite and none is NaN. `copy` may be null. */
INLINE int64_t find_best(const Row *row, float *best, float *copy) {
    int64_t best_stretch = 0;
    ints is_nan = {0};
    *best = -INFINITY;
    for (int64_t start = 0; start < row->size; start += STRETCH) {
        floats peaks[CHAINS];
        UNROLLED (int chain = 0; chain < CHAINS; chain++) peaks[chain] = splat(-INFINITY);
        const int64_t end = MIN(start + STRETCH, row->size);
        int64_t at = start;
        for (; at + STRIDE <= end; at += STRIDE)
            UNROLLED (int chain = 0; chain < CHAINS; chain++) {
                const floats x = adjusted(row, at + chain * LANES, true);
                if (copy) *(floats *)(copy + at + chain * LANES) = x;
                peaks[chain] = larger(x, peaks[chain]), is_nan |= x != x;
            }
        for (; at < end; at += LANES) {
            const floats x = adjusted(row, at, false);
            if (copy) *(floats *)(copy + at) = x;
            peaks[0] = larger(x, peaks[0]), is_nan |= x != x;
        }
        const floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
        if (!any(peak > *best)) continue;
        for (int lane = 0; lane < LANES; lane++) *best = MAX(*best, peak[lane]);
        best_stretch = start;
    }
    if (any(is_nan) || !isfinite(*best)) return -1;
    int64_t token = best_stretch;
    float found = -INFINITY;
    for (int64_t at = best_stretch; at < MIN(best_stretch + STRETCH, row->size); at += LANES) {
        const floats x = at + LANES <= row->size ? adjusted(row, at, true) : adjusted(row, at, false);
        if (any(x > found))
            for (int lane = 0; lane < LANES; lane++)
                if (x[lane] > found) found = x[lane], token = at + lane;
    }
    return token;
}

/* This row is in the cache by now, so the `next` is fetched meanwhile. */
static float log_sum_exp(const Row *plain, float best, const float *next) {
    double total = 0;
    for (int64_t start = 0; start < plain->size; start += STRETCH) {
        floats sum = {0};
        int64_t at = start;
        for (; at + LANES <= MIN(start + STRETCH, plain->size); at += LANES) {
            __builtin_prefetch(next + at, 0, 2);
            sum += power_of_two((*(const floats *)(plain->logits + at) - best) * LOG2_E);
        }
        if (at < MIN(start + STRETCH, plain->size)) sum += power_of_two((adjusted(plain, at, false) - best) * LOG2_E);
        total += lane_sum(sum);
    }
    return best + log(total);
}

/* Floats to integers in the same order, and back. */
INLINE int64_t key_of(float value) {
    int32_t raw;
    memcpy(&raw, &value, sizeof raw);
    return raw < 0 ? -(int64_t)(raw & INT32_MAX) : raw;
}

INLINE float value_of(int64_t key) {
    const uint32_t raw = key < 0 ? (uint32_t)-key | 1u << 31 : (uint32_t)key;
    float value;
    memcpy(&value, &raw, sizeof value);
    return value;
}

/* A value with just the `k` largest at or above it, and any that tie with the last. Each pass halves its range. */
static float top_k_floor(const float *values, int64_t size, int64_t k, float best) {
    int64_t bottom = key_of(-FLT_MAX), top = key_of(best);
    for (int64_t count = 0; bottom < top && count != k;) {
        const int64_t middle = top - (top - bottom) / 2;
        const float least = value_of(middle);
        ints counts = {0};
        for (int64_t at = 0; at < size; at += LANES) counts -= *(const floats *)(values + at) >= least;
        count = 0;
        for (int lane = 0; lane < LANES; lane++) count += counts[lane];
        if (count >= k) bottom = middle;
        else top = middle - 1;
    }
    return value_of(bottom);
}

/* The sum of one group's weights from `floor` up. */
INLINE float mass_from(const float *weights, float floor) {
    floats sums[CHAINS] = {0};
    for (int at = 0; at < GROUP; at += STRIDE)
        UNROLLED (int chain = 0; chain < CHAINS; chain++) {
            const floats x = *(const floats *)(weights + at + chain * LANES);
            sums[chain] += (floats)((ints)x & (x >= floor));
        }
    return lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

static double weigh_groups(const float *weights, int64_t groups, float floor, float *masses) {
    double total = 0;
    for (int64_t group = 0; group < groups; group++) total += masses[group] = mass_from(weights + group * GROUP, floor);
    return total;
}

INLINE uint32_t mix(uint32_t x) {
    for (int round = 0; round < 2; round++) x = (x ^ x >> 16) * 0x45D9F3B;
    return x ^ x >> 16;
}

typedef struct {
    int64_t index;
    double needed; /* The weight with which it would still have won. */
} Winner;

/* An exponential race among the weights from `floor` up. Runner 0 has the noise numbered `first`. */
static Winner race(const float *weights, int64_t count, float floor, uint64_t draw, uint32_t first) {
    int64_t winner = 0;
    double best = 0, second = 0;
    for (int64_t runner = 0; runner < count; runner++) {
        const double weight = weights[runner] >= floor ? weights[runner] : 0;
        const double uniform = (mix(mix(draw >> 32 ^ mix(first + runner)) ^ draw) + 0.5) * 0x1p-32;
        if (weight <= second * (1 - uniform)) continue; /* Its waiting time is at least 1 - uniform. */
        const double speed = weight / -log(uniform);
        if (speed > best) second = best, best = speed, winner = runner;
        else second = MAX(second, speed);
    }
    return (Winner){winner, weights[winner] * second / best};
}

/* The highest floor, from `start` down to `floor`, that leaves a group the `needed` mass. */
static float floor_for(const float *weights, double needed, float start, float floor) {
    int64_t bottom = key_of(floor), top = key_of(start);
    while (bottom < top) {
        const int64_t middle = top - (top - bottom) / 2;
        if (mass_from(weights, value_of(middle)) >= needed) bottom = middle;
        else top = middle - 1;
    }
    return value_of(bottom);
}

/* `values` are the adjusted logits, and become weights.
 *
 * The least weight that top-p keeps is never found. A draw among more tokens stands if that weight is at most `safe`,
 * which one pass tells. If it is not, the floor rises and the race is run again, with the same noise.
 */
static int64_t sample(const Choice *choice, float *values, int64_t vocabulary, float best, float *masses) {
    const int64_t groups = (vocabulary + GROUP - 1) / GROUP;
    for (int64_t at = vocabulary; at < groups * GROUP; at++) values[at] = -INFINITY;
    const float kth = choice->top_k ? top_k_floor(values, groups * GROUP, choice->top_k, best) : -INFINITY;
    const float scale = LOG2_E / choice->temperature;
    float floor = choice->min_p;
    double total = 0;
    for (int64_t group = 0; group < groups; group++) {
        floats sum = {0}, *x = (floats *)(values + group * GROUP);
        for (int at = 0; choice->top_k && at < GROUP / LANES; at++)
            x[at] = choose(x[at] >= kth, x[at], splat(-INFINITY));
        UNROLLED (int at = 0; at < GROUP / LANES; at++) sum += x[at] = power_of_two((x[at] - best) * scale);
        total += masses[group] = lane_sum(sum);
    }
    if (floor > 0) weigh_groups(values, groups, floor, masses);
    while (true) {
        const Winner group = race(masses, groups, 0, choice->draw, GROUP);
        const float *members = values + group.index * GROUP;
        const int64_t member = race(members, GROUP, floor, choice->draw, 0).index;
        if (choice->top_p == 1) return group.index * GROUP + member;
        const float safe = floor_for(members, group.needed, members[member], floor);
        floor = value_of(key_of(safe) + 1);
        if (weigh_groups(values, groups, floor, masses) < choice->top_p * total) return group.index * GROUP + member;
    }
}

static void pick_row(const Picking *all, int64_t index, float *values, float *masses) {
    const Choice choice = all->choices[index];
    const Row plain = {all->logits + index * all->stride, NULL, NULL, all->vocabulary, 0, choice,
                       1 / choice.repetition};
    Row row = plain;
    if (choice.history >= 0) row.history = all->histories + choice.history * all->vocabulary;
    if (choice.mask >= 0) row.mask = all->masks + choice.mask * all->mask_words, row.mask_words = all->mask_words;
    const bool is_plain = !row.history && !row.mask && !choice.temperature;
    float best;
    int64_t token = -1;
    if (is_plain || choice.is_scored) token = find_best(&plain, &best, NULL);
    if (choice.is_scored)
        all->normalizers[index] = token < 0 ? NAN : log_sum_exp(&plain, best, plain.logits + all->stride);
    if (!is_plain) token = find_best(&row, &best, choice.temperature ? values : NULL);
    all->picks[index] = token >= 0 && choice.temperature ? sample(&choice, values, row.size, best, masses) : token;
}

void pick(const Picking *all, int64_t threads) {
    const int64_t groups = (all->vocabulary + GROUP - 1) / GROUP, size = groups * GROUP;
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4) if (all->rows * size > PARALLEL_NUMBERS)
    for (int64_t row = 0; row < all->rows; row++) {
        float *values = all->scratch + all->scratch_stride * omp_get_thread_num();
        pick_row(all, row, values, values + size);
    }
}
