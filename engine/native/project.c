/* Linear layers. Weights are packed once, into panels of [inputs, PANEL outputs] that a product reads in order. */

#include "vectors.h"

enum { STORE, ADD, GATE, GELU_GATE };
/* So much of a panel, and the unfinished sums of so many rows, stay in a core's own cache. */
enum { DEPTH = 2048, BLOCK_TILES = 24 };

typedef struct {
    const void *panels;
    const float *bias;
    int64_t words, panel_count, layout, ending; /* A row of inputs has so many words. */
} Weights;

int64_t lanes(void) { return LANES; }

int64_t panel_width(void) { return PANEL; }

int64_t can_pair(void) { return CAN_PAIR; }

/* Whether all are bfloat16 numbers, as those of most checkpoints are. */
int64_t can_halve(const uint32_t *numbers, int64_t count, int64_t threads) {
    uint32_t any = 0;
#pragma omp parallel for num_threads(threads) reduction(| : any)
    for (int64_t i = 0; i < count; i++) any |= numbers[i];
    return !(any & 0xFFFF);
}

/* `sources` has the address of each output's row of weights. */
void pack(const Weights *weights, const uint32_t *const *sources, int64_t threads) {
    const int64_t words = weights->words, width = weights->layout == HALVED ? PANEL / 2 : PANEL;
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < weights->panel_count; panel++) {
        const uint32_t *const *rows = sources + panel * PANEL;
        uint32_t *out = (uint32_t *)weights->panels + panel * words * width;
        for (int64_t k = 0; k < words; k++)
            for (int i = 0; i < width; i++) {
                int low = i + i / LANES * LANES;
                *out++ = weights->layout == HALVED ? rows[low][k] >> 16 | rows[low + LANES][k] : rows[i][k];
            }
    }
}

/* GELU in its tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y). */
INLINE floats gelu(floats x) { return x * sigmoid(1.5957691216f * x * (1.0f + 0.044715f * x * x)); }

/* With either gate, the vectors of a panel are gates and their values in turn, and the result is SwiGLU or GeGLU. */
INLINE void finish(const floats sums[VECTORS], float *row, int64_t panel, int64_t ending) {
    floats *out = (floats *)row + panel * (ending >= GATE ? VECTORS / 2 : VECTORS);
    if (ending == GATE) {
        UNROLLED (int v = 0; v < VECTORS; v += 2) out[v / 2] = sums[v] * sigmoid(sums[v]) * sums[v + 1];
    } else if (ending == GELU_GATE) {
        UNROLLED (int v = 0; v < VECTORS; v += 2) out[v / 2] = gelu(sums[v]) * sums[v + 1];
    } else if (ending == ADD) {
        UNROLLED (int v = 0; v < VECTORS; v++) out[v] += sums[v];
    } else {
        UNROLLED (int v = 0; v < VECTORS; v++) out[v] = sums[v];
    }
}

/* Up to BLOCK_TILES tiles by one panel. The rows are dealt evenly, so that no tile multiplies many that are missing. */
INLINE void project_block(const Weights *weights, int64_t panel, Rows in, int tiles, float *out, int64_t out_stride,
                          const Layout layout) {
    const int64_t words = weights->words, step = PANEL * (layout == HALVED ? 2 : 4);
    const int least = in.count / tiles, taller = in.count % tiles;
    const floats *bias = (const floats *)weights->bias + panel * VECTORS;
    floats unfinished[BLOCK_TILES][ROWS][VECTORS] ALIGNED;
    for (int64_t from = 0; from < words; from += DEPTH) {
        const int64_t depth = MIN(DEPTH, words - from);
        const char *part = (const char *)weights->panels + (panel * words + from) * step;
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t first = tile * least + MIN(tile, taller);
            Rows left = {in.first + first * in.row_stride + from, least + (tile < taller), in.row_stride, 1};
            /* The tiles fetch the next weights between them, so memory is read while the arithmetic runs. */
            int64_t share = MIN(CACHE_LINE, (step + tiles - 1) / tiles);
            Ahead ahead = {part + depth * (step + tile * share), share};
            floats sums[ROWS][VECTORS];
            UNROLLED (int row = 0; row < ROWS; row++)
                UNROLLED (int v = 0; v < VECTORS; v++) sums[row][v] = from ? unfinished[tile][row][v] : bias[v];
            if (left.count == ROWS) multiply(sums, left, part, depth, ahead, ROWS, VECTORS, layout);
            else if (left.count == ROWS - 1) multiply(sums, left, part, depth, ahead, ROWS - 1, VECTORS, layout);
            else multiply(sums, left, part, depth, ahead, ROWS - 2, VECTORS, layout);
            UNROLLED (int row = 0; row < ROWS; row++)
                if (from + depth < words) {
                    UNROLLED (int v = 0; v < VECTORS; v++) unfinished[tile][row][v] = sums[row][v];
                } else if (row < left.count) {
                    finish(sums[row], out + (first + row) * out_stride, panel, weights->ending);
                }
        }
    }
}

/* `out` has room for whole panels.
 *
 * Work is numbered by block of rows, then panel, then tile, and each thread takes an equal run of it. With many rows a
 * thread keeps to its own, which then stay in its cache from one kernel to the next. With few, it has its own panels.
 */
void project(const Weights *weights, const float *in, int64_t in_stride, float *out, int64_t out_stride, int64_t count,
             int64_t threads) {
    const int64_t tiles = (count + ROWS - 1) / ROWS, panels = weights->panel_count, layout = weights->layout;
    const int64_t blocks = (tiles + BLOCK_TILES - 1) / BLOCK_TILES;
#pragma omp parallel num_threads(threads)
    {
        const int64_t own = omp_get_thread_num(), team = omp_get_num_threads();
        const int64_t start = tiles * panels * own / team, end = tiles * panels * (own + 1) / team;
        for (int64_t block = 0; block < blocks; block++) {
            const int64_t before = tiles * block / blocks, size = tiles * (block + 1) / blocks - before;
            const int64_t stop = MIN(end - before * panels, size * panels);
            for (int64_t at = MAX(start - before * panels, 0), taken; at < stop; at += taken) {
                const int64_t panel = at / size, tile = before + at % size, first = count * tile / tiles;
                taken = MIN(stop - at, size - at % size);
                Rows rows = {in + first * in_stride, count * (tile + taken) / tiles - first, in_stride, 1};
                float *to = out + first * out_stride;
                if (CAN_PAIR && layout == PAIRED) project_block(weights, panel, rows, taken, to, out_stride, PAIRED);
                else if (layout == HALVED) project_block(weights, panel, rows, taken, to, out_stride, HALVED);
                else project_block(weights, panel, rows, taken, to, out_stride, WHOLE);
            }
        }
    }
}
