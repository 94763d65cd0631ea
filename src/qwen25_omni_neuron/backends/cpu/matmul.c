// y = x W^T + bias in float32, for AVX2. W comes as panels: [outputs / 16][inputs][16].
//
// With `levels` above 0, x, W and y are cut into 2^levels blocks a side, and Strassen's rule takes
// 7^levels block products in place of 8^levels. The blocks are summed on the way into the cache, so
// no weight is stored twice. Neighbouring rows of x go to different blocks, so a row is mixed only
// with the others of its group of 2^levels. No sum's order depends on the number of threads.

#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

enum { PANEL = 16, TILE_ROWS = 6, BAND_ROWS = 96, STREAMS = 4, MAX_BLOCKS = 16, MAX_PRODUCTS = 49 };

typedef __m256_u Vector;
typedef struct { Vector low, high; } Line;  // one row of a panel
typedef struct { const char *from; long pace; } Fetch;  // weights to prefetch, and the bytes for each input
typedef struct { int count; struct { long row, column; float sign; } terms[4]; } Sum;  // of blocks

// For each of the seven products: the signs of the quarters of x and W^T in it, and its signs in y's.
static const int STRASSEN[7][3][4] = {
    {{1, 0, 0, 1}, {1, 0, 0, 1}, {1, 0, 0, 1}},
    {{0, 0, 1, 1}, {1, 0, 0, 0}, {0, 0, 1, -1}},
    {{1, 0, 0, 0}, {0, 1, 0, -1}, {0, 1, 0, 1}},
    {{0, 0, 0, 1}, {-1, 0, 1, 0}, {1, 0, 1, 0}},
    {{1, 1, 0, 0}, {0, 0, 0, 1}, {-1, 1, 0, 0}},
    {{-1, 0, 1, 0}, {1, 1, 0, 0}, {0, 0, 0, 1}},
    {{0, 1, 0, -1}, {0, 0, 1, 1}, {1, 0, 0, 0}},
};

typedef struct {
    const float *x;
    const Line *panels, *bias;
    float *y;
    long rows, inputs, outputs;
    int gelu, side, products;
    long depth, stride;  // a block's inputs, and the distance between rows of summed x
    struct { Sum x, w, y; } sums[MAX_PRODUCTS];
} Job;

static Sum blocks_of(int product, int operand, int levels) {
    Sum sum = {0};
    for (int row = 0; row < 1 << levels; row++)
        for (int column = 0; column < 1 << levels; column++) {
            int sign = 1;
            for (int level = 0, rest = product; level < levels; level++, rest /= 7)
                sign *= STRASSEN[rest % 7][operand][2 * (row >> level & 1) + (column >> level & 1)];
            if (sign) sum.terms[sum.count++] = (typeof(*sum.terms)){row, column, sign};
        }
    return sum;
}

static inline Vector splat(float value) { return _mm256_set1_ps(value); }

// Four terms always, so that it is one pass. A caller's unused ones have the sign 0.
static inline void add_up(float *total, long step, const float *terms[4], float signs[4], long length) {
    const float *a = terms[0], *b = terms[1] ?: a, *c = terms[2] ?: a, *d = terms[3] ?: a;
    float p = signs[0], q = signs[1], r = signs[2], s = signs[3];
#pragma omp simd
    for (long at = 0; at < length; at++)
        total[at * step] = p * a[at] + q * b[at] + r * c[at] + s * d[at];
}

// Writes one of the `height` rows of a sum of x. A last, short tile is stored column by column.
static void sum_x(const Job *job, const Sum *sum, const float *x, long row, long height, float *total) {
    const float *terms[4] = {0};
    float signs[4] = {0};
    for (int at = 0; at < sum->count; at++) {
        long source = row * job->side + sum->terms[at].row;
        terms[at] = x + source * job->inputs + sum->terms[at].column * job->depth;
        signs[at] = sum->terms[at].sign;
    }
    long left = height % TILE_ROWS, full = height - left;
    if (row < full) add_up(total + row * job->stride, 1, terms, signs, job->depth);
    else add_up(total + full * job->stride + row - full, left, terms, signs, job->depth);
}

static const Line *block_of_w(const Job *job, const Sum *sum, int term, long first_panel) {
    long panel = first_panel + sum->terms[term].column;
    return job->panels + panel * job->inputs + sum->terms[term].row * job->depth;
}

static const Line *sum_w(const Job *job, const Sum *sum, long first_panel, Line *total) {
    const float *terms[4] = {0};
    float signs[4] = {0};
    for (int at = 0; at < sum->count; at++) {
        terms[at] = (const float *)block_of_w(job, sum, at, first_panel);
        signs[at] = sum->terms[at].sign;
    }
    if (sum->count == 1 && signs[0] == 1) return (const Line *)terms[0];
    add_up((float *)total, 1, terms, signs, job->depth * PANEL);
    return total;
}

// Inlined with a constant `rows`, so that the tile stays in registers. A full tile is bound by
// arithmetic, and meanwhile fetches the next tile's x and the weights `wanted` soon. A short one, as
// in decoding, is bound by memory, which is faster when it is read at several places at once.
static inline __attribute__((always_inline)) void multiply_tile(
    int rows, const Job *job, const float *x, const Line *w, Fetch wanted, const Sum *into, Line *band
) {
    Vector low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    const int streams = rows == TILE_ROWS ? 1 : STREAMS;
    const long length = job->depth / streams, stride = job->stride;
#pragma GCC unroll 4
    for (long step = 0; step < length; step++)
        for (int stream = 0; stream < streams; stream++) {
            long at = stream * length + step;
            if (rows == TILE_ROWS) {
                __builtin_prefetch(x + TILE_ROWS * (stride + at));
                __builtin_prefetch(wanted.from + at * wanted.pace, 0, 2);
            }
            Vector w_low = w[at].low, w_high = w[at].high;
            for (int row = 0; row < rows; row++) {
                Vector value = splat(x[rows == TILE_ROWS ? row * stride + at : at * rows + row]);
                low[row] = _mm256_fmadd_ps(value, w_low, low[row]);
                high[row] = _mm256_fmadd_ps(value, w_high, high[row]);
            }
        }
    for (int at = 0; at < into->count; at++) {
        Line *line = band + into->terms[at].row * job->side + into->terms[at].column;
        Vector sign = splat(into->terms[at].sign);
        for (long row = 0, apart = job->side * job->side; row < rows; row++, line += apart)
            *line = (Line){line->low + sign * low[row], line->high + sign * high[row]};
    }
}

// Adds one product to the band of y that begins at `panel`.
static void multiply_band(const Job *job, int product, long panel, long rows, const float *x, Line *band) {
    _Alignas(64) Line summed_w[job->side > 1 ? job->depth : 1];
    const Line *w = sum_w(job, &job->sums[product].w, panel, summed_w);
    const Sum *into = &job->sums[product].y, *next = &job->sums[(product + 1) % job->products].w;
    long next_panel = product + 1 < job->products ? panel : (panel + job->side) % (job->outputs / PANEL);
    // The tiles share out the fetching of the next weights, so that memory is busy all the while.
    long parts = rows / TILE_ROWS / next->count ?: 1, pace = (sizeof(Line) + parts - 1) / parts;
    for (long tile = 0; rows >= TILE_ROWS; tile++, rows -= TILE_ROWS) {
        const Line *block = block_of_w(job, next, tile / parts % next->count, next_panel);
        Fetch wanted = {(const char *)(block + tile % parts * job->depth / parts), pace};
        multiply_tile(TILE_ROWS, job, x, w, wanted, into, band);
        x += TILE_ROWS * job->stride;
        band += TILE_ROWS * job->side * job->side;
    }
    switch (rows) {
        case 1: multiply_tile(1, job, x, w, (Fetch){0}, into, band); break;
        case 2: multiply_tile(2, job, x, w, (Fetch){0}, into, band); break;
        case 3: multiply_tile(3, job, x, w, (Fetch){0}, into, band); break;
        case 4: multiply_tile(4, job, x, w, (Fetch){0}, into, band); break;
        case 5: multiply_tile(5, job, x, w, (Fetch){0}, into, band); break;
    }
}

// The tanh form, as x / (1 + 2^power). The power's fraction goes through Taylor's series.
static inline Vector gelu(Vector x) {
    Vector power = x * (-2.3022082f - 0.10294324f * x * x);
    power = _mm256_min_ps(_mm256_max_ps(power, splat(-60)), splat(60));
    Vector whole = _mm256_round_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    Vector rest = (power - whole) * 0.69314718f;
    Vector series = 1.f / 24 + rest * (1.f / 120 + rest * (1.f / 720));
    series = 1 + rest * (1 + rest * (1.f / 2 + rest * (1.f / 6 + rest * series)));
    return x / (1 + series * (Vector)_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23));
}

static void store_band(const Job *job, const Line *band, long first_row, long rows, long first_panel) {
    for (long row = first_row; row < first_row + rows; row++)
        for (long panel = first_panel; panel < first_panel + job->side; panel++) {
            Line line = *band++;
            if (job->bias) line = (Line){line.low + job->bias[panel].low, line.high + job->bias[panel].high};
            if (job->gelu) line = (Line){gelu(line.low), gelu(line.high)};
            ((Line *)(job->y + row * job->outputs))[panel] = line;
        }
}

// Every thread runs this. They sum a band of x together, and then share out the panels.
static void run_band(const Job *job, long first_row, float *summed_x) {
    long side = job->side, left = job->rows - first_row;
    long rows = left < side * BAND_ROWS ? left : side * BAND_ROWS, height = rows / side;
    const float *x = job->x + first_row * job->inputs;
    _Alignas(64) Line band[MAX_BLOCKS * BAND_ROWS];
#pragma omp for
    for (long row = 0; row < height; row++)
        for (int product = 0; product < job->products; product++)
            sum_x(job, &job->sums[product].x, x, row, height, summed_x + product * height * job->stride);
#pragma omp for schedule(guided)
    for (long panel = 0; panel < job->outputs / PANEL; panel += side) {
        memset(band, 0, height * side * side * sizeof(Line));
        for (int product = 0; product < job->products; product++)
            multiply_band(job, product, panel, height, summed_x + product * height * job->stride, band);
        store_band(job, band, first_row, rows, panel);
    }
}

// A bucket's padding is rows of zeros at the end. They all have one result, so only the first is needed.
static long rows_needed(const Job *job) {
    long end = job->rows * job->inputs;
    while (end && job->x[end - 1] == 0) end--;
    long needed = (end + job->inputs - 1) / job->inputs + 1;
    return needed < job->rows ? needed : job->rows;
}

// `levels` is at most 2. 1 << levels divides `rows`, and 16 << levels divides `inputs` and `outputs`.
// Returns 0 for want of memory.
int linear(
    const float *x, const Line *panels, const Line *bias, float *y,
    long rows, long inputs, long outputs, long gelu, long levels, long threads
) {
    Job job = {x, panels, bias, y, rows, inputs, outputs, gelu, 1 << levels, 1, inputs >> levels};
    if (!levels) job.rows = rows_needed(&job);
    job.stride = job.depth + PANEL;  // or a tile's rows would compete for the same cache sets
    for (int level = 0; level < levels; level++) job.products *= 7;
    for (int product = 0; product < job.products; product++) {
        job.sums[product].x = blocks_of(product, 0, levels);
        job.sums[product].w = blocks_of(product, 1, levels);
        job.sums[product].y = blocks_of(product, 2, levels);
    }
    long height = rows >> levels < BAND_ROWS ? rows >> levels : BAND_ROWS;
    float *summed_x = _mm_malloc(job.products * height * job.stride * sizeof(float), 64);
    if (!summed_x) return 0;
#pragma omp parallel num_threads(threads)
    for (long row = 0; row < job.rows; row += job.side * BAND_ROWS) run_band(&job, row, summed_x);
    for (long row = job.rows; row < rows; row++)
        memcpy(y + row * outputs, y + (job.rows - 1) * outputs, outputs * sizeof(float));
    _mm_free(summed_x);
    return 1;
}
