/* Attention over the prefix tree, with keys and values read where they lie in the pool.
 *
 * A tile is up to PANEL queries of one KV head, one in each lane. Keys and values are then the left side of `multiply`,
 * which needs no packing, and the running softmax has no step across lanes. A tile passes once through every block
 * that covers any of its queries, so there are no partial results to merge.
 *
 * A bfloat16 pool is multiplied in pairs where the processor can, and else widened, a chunk at a time.
 */

#include <math.h>

#include "vectors.h"

enum { CHUNK = 24 * ROWS }; /* Keys at a time. */

typedef struct {
    int64_t first_query, end_query, slot, length, position;
} Block;

typedef struct {
    const float *queries;
    const char *keys, *values;
    const float *sinks;
    float *out;
    const int64_t *rows; /* The step's tokens that attend, in ascending order. Each gets a row of `out`. */
    const int64_t *positions;
    const Block *blocks;
    int64_t row_count, block_count, query_stride, heads, kv_heads, key_size, value_size, capacity, window, is_chunked;
    int64_t is_bfloat16;
    float scale, softcap;
} Attention;

typedef struct {
    floats (*queries)[VECTORS], (*mixed)[VECTORS]; /* [key size] and [value size] */
    floats best[VECTORS], total[VECTORS];          /* Scores are in powers of two. */
    ints newest[VECTORS];                          /* Each query's position, or -1 outside the block at hand. */
    ints reach[VECTORS];                           /* How many keys each query sees, its own included. */
    int64_t open_from, open_until;                 /* Every query sees the block's keys between these positions. */
    uint32_t *staged;                              /* A chunk's bfloat16 keys or values, as they are multiplied. */
} Tile;

INLINE bool is_paired(const Attention *a) { return CAN_PAIR && a->is_bfloat16 && a->key_size % 2 == 0; }

static const void *widen(const uint16_t *restrict numbers, int64_t count, uint32_t *restrict out) {
    for (int64_t i = 0; i < count; i++) out[i] = (uint32_t)numbers[i] << 16;
    return out;
}

/* Every two rows become one row of words. An odd last one is paired with zeros. */
static const void *pair_rows(const uint16_t *restrict rows, int64_t count, int64_t size, uint32_t *restrict out) {
    for (int64_t row = 0; row < count; row += 2) {
        const uint16_t *low = rows + row * size, *high = rows + MIN(row + 1, count - 1) * size;
        const uint32_t kept = row + 1 < count ? UINT32_MAX : UINT16_MAX;
        for (int64_t i = 0; i < size; i++) out[row / 2 * size + i] = (low[i] | (uint32_t)high[i] << 16) & kept;
    }
    return out;
}

INLINE floats pair(floats low, floats high) {
    return (floats)(((bits)low + 0x8000) >> 16 | (((bits)high + 0x8000) & 0xFFFF0000));
}

INLINE int64_t oldest_seen(const Attention *a, int64_t position) {
    return a->is_chunked ? position - position % a->window : position + 1 - a->window;
}

INLINE floats capped(floats scores, float cap) { return (2 * sigmoid(scores * (2 / cap)) - 1) * cap; }

/* Takes in the `count` keys from `slot` and `position` on, for `vectors` of the tile's vectors from `first` on.
 *
 * While the keys are multiplied their values are fetched, and while those are, the keys from slot `next` on.
 */
INLINE void attend_chunk(const Attention *a, Tile *tile, int64_t slot, int64_t count, int32_t position, int64_t next,
                         int first, const int vectors, const Layout layout) {
    floats weights[CHUNK][VECTORS] ALIGNED, sums[ROWS][VECTORS], kept[VECTORS];
    const int64_t key_size = a->key_size, value_size = a->value_size, bytes = a->is_bfloat16 ? 2 : 4;
    const int64_t key_words = layout == PAIRED ? key_size / 2 : key_size;
    const void *keys = a->keys + slot * key_size * bytes, *values = a->values + slot * value_size * bytes;
    if (a->is_bfloat16 && layout == WHOLE) keys = widen(keys, count * key_size, tile->staged);
    for (int64_t key = 0; key < count; key += ROWS) {
        UNROLLED (int row = 0; row < ROWS; row++)
            UNROLLED (int v = 0; v < vectors; v++) sums[row][v] = splat(0);
        Ahead ahead = {(const char *)values + key * value_size * bytes, ROWS * sizeof(float)};
        Rows left = {(const float *)keys + key * key_words, count - key, key_words, 1};
        multiply(sums, left, &tile->queries[0][first], key_words, ahead, ROWS, vectors, layout);
        const float scale = layout == PAIRED ? a->scale * LOG2_E : 1; /* Paired queries are not rounded twice. */
        UNROLLED (int row = 0; row < ROWS; row++)
            UNROLLED (int v = 0; v < vectors; v++) weights[key + row][v] = sums[row][v] * scale;
    }
    for (int64_t key = 0; a->softcap && key < count; key++)
        for (int v = 0; v < vectors; v++) weights[key][v] = capped(weights[key][v], a->softcap * LOG2_E);

    const bool is_open = tile->open_from <= position && position + count <= tile->open_until;
    for (int32_t key = 0; !is_open && key < count; key++)
        UNROLLED (int v = 0; v < vectors; v++) {
            /* Without a sign, the distance to a later key is larger than any window. */
            ints is_seen = (bits)(tile->newest[first + v] - (position + key)) < (bits)tile->reach[first + v];
            weights[key][v] = choose(is_seen, weights[key][v], splat(-INFINITY));
        }

    floats best[VECTORS], total[VECTORS];
    UNROLLED (int v = 0; v < vectors; v++) best[v] = tile->best[first + v];
    for (int64_t key = 0; key < count; key++)
        UNROLLED (int v = 0; v < vectors; v++) best[v] = larger(weights[key][v], best[v]);
    UNROLLED (int v = 0; v < vectors; v++) {
        kept[v] = power_of_two(tile->best[first + v] - best[v]);
        total[v] = tile->total[first + v] * kept[v];
    }
    for (int64_t key = 0; key < count; key++)
        UNROLLED (int v = 0; v < vectors; v++) total[v] += weights[key][v] = power_of_two(weights[key][v] - best[v]);
    UNROLLED (int v = 0; v < vectors; v++) tile->best[first + v] = best[v], tile->total[first + v] = total[v];

    const int64_t steps = layout == PAIRED ? (count + 1) / 2 : count;
    if (layout == PAIRED) {
        values = pair_rows(values, count, value_size, tile->staged);
        for (int64_t key = 0; key < count; key += 2)
            UNROLLED (int v = 0; v < vectors; v++)
                weights[key / 2][v] = pair(weights[key][v], key + 1 < count ? weights[key + 1][v] : splat(0));
    } else if (a->is_bfloat16) {
        values = widen(values, count * value_size, tile->staged);
    }
    for (int64_t part = 0; part < value_size; part += ROWS) {
        floats(*mixed)[VECTORS] = tile->mixed + part;
        UNROLLED (int row = 0; row < ROWS; row++)
            UNROLLED (int v = 0; v < vectors; v++) sums[row][v] = mixed[row][first + v] * kept[v];
        Ahead ahead = {a->keys + (next * key_size + part * count) * bytes, ROWS * sizeof(float)};
        Rows left = {(const float *)values + part, value_size - part, 1, value_size};
        multiply(sums, left, weights, steps, ahead, ROWS, vectors, layout);
        /* Other lanes stay as they were, so that one request's overflow cannot reach its neighbor as 0 * NaN. */
        UNROLLED (int row = 0; row < ROWS; row++)
            UNROLLED (int v = 0; v < vectors; v++)
                mixed[row][first + v] = choose(tile->newest[first + v] >= 0, sums[row][v], mixed[row][first + v]);
    }
}

/* `tokens` has the step's token in each of the tile's `count` lanes. */
INLINE void attend_block(const Attention *a, Tile *tile, const Block *block, int64_t kv_head, const int64_t *tokens,
                         int count, const Layout layout) {
    int32_t *newest = (int32_t *)tile->newest;
    int64_t first_lane = PANEL, last_lane = 0, earliest = INT32_MAX, latest = -1;
    for (int lane = 0; lane < PANEL; lane++) {
        bool is_inside = lane < count && block->first_query <= tokens[lane] && tokens[lane] < block->end_query;
        newest[lane] = is_inside ? a->positions[tokens[lane]] : -1;
        if (is_inside) {
            first_lane = MIN(first_lane, lane), last_lane = lane;
            earliest = MIN(earliest, newest[lane]), latest = MAX(latest, newest[lane]);
        }
    }
    const int lanes = last_lane + 1 - first_lane, first = first_lane / LANES, vectors = last_lane / LANES + 1 - first;
    tile->open_from = oldest_seen(a, latest);
    tile->open_until = lanes == count ? earliest + 1 : 0;

    const int64_t origin = kv_head * a->capacity + block->slot - block->position;
    const int64_t end = MIN(block->position + block->length, latest + 1);
    const Block *after = MIN(block + 1, a->blocks + a->block_count - 1);
    for (int64_t at = MAX(block->position, oldest_seen(a, earliest)); at < end; at += CHUNK) {
        const int64_t keys = MIN(CHUNK, end - at);
        const int64_t next = at + CHUNK < end ? origin + at + CHUNK : kv_head * a->capacity + after->slot;
        if (vectors == 1) attend_chunk(a, tile, origin + at, keys, at, next, first, 1, layout);
        else if (vectors == 2 || VECTORS == 2) attend_chunk(a, tile, origin + at, keys, at, next, first, 2, layout);
        else attend_chunk(a, tile, origin + at, keys, at, next, 0, VECTORS, layout);
    }
}

/* A KV head's queries are numbered by row, and then by their head among those that share it. */
static void attend_tile(const Attention *a, int64_t kv_head, int64_t first_query, int count) {
    const int64_t group = a->heads / a->kv_heads;
    float queries[a->key_size][PANEL] ALIGNED, mixed[a->value_size + ROWS][PANEL] ALIGNED;
    __builtin_memset(queries, 0, sizeof queries), __builtin_memset(mixed, 0, sizeof mixed);
    uint32_t staged[a->is_bfloat16 ? CHUNK * MAX(a->key_size, a->value_size) : 1] ALIGNED;
    Tile tile = {.queries = (void *)queries, .mixed = (void *)mixed, .staged = staged};
    float *best = (float *)tile.best, *total = (float *)tile.total;
    int64_t tokens[PANEL];
    for (int lane = 0; lane < count; lane++) {
        const int64_t head = kv_head * group + (first_query + lane) % group;
        tokens[lane] = a->rows[(first_query + lane) / group];
        ((int32_t *)tile.reach)[lane] = a->positions[tokens[lane]] + 1 - oldest_seen(a, a->positions[tokens[lane]]);
        const float *query = a->queries + tokens[lane] * a->query_stride + head * a->key_size;
        if (is_paired(a))
            for (int64_t i = 0; i < a->key_size; i++) ((uint16_t *)&queries[i / 2][lane])[i % 2] = narrowed(query[i]);
        else
            for (int64_t i = 0; i < a->key_size; i++) queries[i][lane] = query[i] * (a->scale * LOG2_E);
        best[lane] = a->sinks ? a->sinks[head] * LOG2_E : -1e30f;
        total[lane] = a->sinks ? 1 : 0;
    }
    for (const Block *block = a->blocks; block < a->blocks + a->block_count; block++) {
        if (tokens[count - 1] < block->first_query || block->end_query <= tokens[0]) continue;
        if (is_paired(a)) attend_block(a, &tile, block, kv_head, tokens, count, PAIRED);
        else attend_block(a, &tile, block, kv_head, tokens, count, WHOLE);
    }
    for (int lane = 0; lane < count; lane++) {
        const int64_t row = (first_query + lane) / group, head = kv_head * group + (first_query + lane) % group;
        float *out = a->out + (row * a->heads + head) * a->value_size, share = 1 / total[lane];
        for (int64_t i = 0; i < a->value_size; i++) out[i] = mixed[i][lane] * share;
    }
}

void attend(const Attention *a, int64_t threads) {
    const int64_t queries = a->row_count * (a->heads / a->kv_heads);
    int64_t width = PANEL;
    while (width > LANES && a->kv_heads * queries < 2 * threads * width) width /= 2; /* Work for every thread. */
    const int64_t tiles = (queries + width - 1) / width;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < a->kv_heads * tiles; task++) {
        const int64_t first = (tiles - 1 - task % tiles) * width; /* Later tokens see more keys, so they start first. */
        attend_tile(a, task / tiles, first, MIN(width, queries - first));
    }
}
