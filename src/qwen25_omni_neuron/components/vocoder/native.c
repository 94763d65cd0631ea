// The vocoder's two hot loops, on float32 signals laid out as [time, channels]. native.py calls them.
// Threads divide outputs and never a sum, so their number does not change the result.

#include <omp.h>
#include <string.h>

#if defined(__AVX512F__)
#define CPU_LANES 16
#elif defined(__AVX__)
#define CPU_LANES 8
#else
#define CPU_LANES 4
#endif
#ifndef LANES  // tests set it, to try another CPU's tiling
#define LANES CPU_LANES
#endif

// A product keeps ROWS x VECTORS sums in registers.
enum { ROWS = LANES == 16 ? 8 : 4, VECTORS = 3, PANEL = VECTORS * LANES };

const long panel_width = PANEL;

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

// The first `count` lanes of a vector, or all of them where `count` is larger. The others read as zero.
INLINE vector load(const float *from, long count) {
    if (count >= LANES) return *(const vector *)from;
    vector value = {0};
    if (count > 0) memcpy(&value, from, count * sizeof(float));
    return value;
}

INLINE void store(float *to, vector value, long count) {
    if (count >= LANES) *(vector *)to = value;
    else for (long lane = 0; lane < count; lane++) to[lane] = value[lane];
}

typedef struct { float *data; long rows; } signal;
typedef struct { signal kept, fresh; } window;

// Null beyond the window's end.
INLINE const float *window_row(window w, long row, long channels) {
    if (row < w.kept.rows) return w.kept.data + row * channels;
    return row - w.kept.rows < w.fresh.rows ? w.fresh.data + (row - w.kept.rows) * channels : 0;
}

// ---- Matrix products ----

typedef struct { float *data; long stride; } matrix;

INLINE matrix from_row(matrix m, long row) { return (matrix){m.data + row * m.stride, m.stride}; }

// Left to itself, GCC reads the vector from memory again for every row.
INLINE vector in_register(const float *from) {
    vector value = load(from, LANES);
#if defined(__x86_64__) && LANES == CPU_LANES
    __asm__("" : "+v"(value));
#endif
    return value;
}

INLINE void multiply_rows(matrix a, matrix b, matrix out, int rows, long depth, matrix prefetch) {
    vector sums[ROWS][VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] = (vector){0};
    for (long k = 0; k < depth; k++) {
        vector line[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) line[v] = in_register(from_row(b, k).data + v * LANES);
        if (prefetch.data) __builtin_prefetch(from_row(prefetch, k).data, 0, 2);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] += from_row(a, row).data[k] * line[v];
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) ((vector *)from_row(out, row).data)[v] = sums[row][v];
}

// out[rows, PANEL] = a[rows, depth] b[depth, PANEL]. Meanwhile the panel `next`, if any, comes into cache.
INLINE void multiply(matrix a, matrix b, matrix out, long rows, long depth, float *next) {
    long row = 0, pace = next ? ceil_div(PANEL, max(rows / ROWS, 1)) : 0;
    for (; row + ROWS <= rows; row += ROWS) {
        matrix share = {next ? next + row / ROWS * pace * depth : 0, pace};
        multiply_rows(from_row(a, row), b, from_row(out, row), ROWS, depth, share);
    }
    UNROLLED for (int few = ROWS / 2; few; few /= 2)
        if (row + few <= rows) {
            multiply_rows(from_row(a, row), b, from_row(out, row), few, depth, (matrix){0});
            row += few;
        }
}

// ---- Convolution, a tile at a time. winograd.py explains it. ----

typedef struct {
    long inputs, outputs, dilation;
    long tile_in, tile_out, products;
    float *encode;  // [products, tile_in]
    float *weight;  // [products, panels, inputs, PANEL]
    float *decode;  // [tile_out, products]
    float *bias;    // [panels, PANEL]
} filter;

// A tile's rows lie `dilation` apart, so that many tiles interleave.
INLINE long first_row(const filter *f, long tile) {
    return tile / f->dilation * f->dilation * f->tile_out + tile % f->dilation;
}

static void encode_tile(const filter *f, window in, long tile, matrix encoded) {
    vector rows[f->tile_in][VECTORS];
    long first = first_row(f, tile);
    for (long channel = 0; channel < f->inputs; channel += PANEL) {
        for (long i = 0; i < f->tile_in; i++) {
            const float *row = window_row(in, first + i * f->dilation, f->inputs);
            UNROLLED for (long v = 0, at = channel; v < VECTORS; v++, at += LANES)
                rows[i][v] = row ? load(row + at, f->inputs - at) : (vector){0};
        }
        multiply((matrix){f->encode, f->tile_in}, (matrix){(float *)rows, PANEL},
                 (matrix){encoded.data + channel, encoded.stride}, f->products, f->tile_in, 0);
    }
}

static void decode_tile(const filter *f, matrix mixed, long tile, signal out) {
    vector rows[f->tile_out][VECTORS];
    long first = first_row(f, tile);
    for (long channel = 0; channel < f->outputs; channel += PANEL) {
        multiply((matrix){f->decode, f->products}, (matrix){mixed.data + channel, mixed.stride},
                 (matrix){(float *)rows, PANEL}, f->tile_out, f->products, 0);
        for (long i = 0; i < f->tile_out && first + i * f->dilation < out.rows; i++) {
            float *row = out.data + (first + i * f->dilation) * f->outputs;
            UNROLLED for (long v = 0, at = channel; v < VECTORS; v++, at += LANES)
                store(row + at, rows[i][v] + load(f->bias + at, LANES), f->outputs - at);
        }
    }
}

INLINE long padded(long channels) { return ceil_div(channels, PANEL) * PANEL; }

// One product's share of the scratch space. The odd cache line keeps products out of each other's sets.
INLINE long plane(long tiles, long channels) { return ceil_div(tiles * padded(channels), 32) * 32 + 16; }

INLINE long space(const filter *f, long tiles) {
    return f->products * (plane(tiles, f->inputs) + plane(tiles, f->outputs));
}

static void convolve_tiles(const filter *f, window in, signal out, long first, long tiles, float *scratch,
                           long threads) {
    long in_width = padded(f->inputs), out_width = padded(f->outputs), panels = out_width / PANEL;
    matrix encoded = {scratch, plane(tiles, f->inputs)};
    matrix mixed = {from_row(encoded, f->products).data, plane(tiles, f->outputs)};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long t = 0; t < tiles; t++)
            encode_tile(f, in, first + t, (matrix){encoded.data + t * in_width, encoded.stride});
#pragma omp for schedule(guided)
        for (long job = 0; job < f->products * panels; job++) {
            long product = job / panels, channel = job % panels * PANEL;
            matrix weight = {f->weight + job * f->inputs * PANEL, PANEL};
            multiply((matrix){from_row(encoded, product).data, in_width}, weight,
                     (matrix){from_row(mixed, product).data + channel, out_width}, tiles, f->inputs,
                     from_row(weight, f->inputs).data);
        }
#pragma omp for nowait
        for (long t = 0; t < tiles; t++)
            decode_tile(f, (matrix){mixed.data + t * out_width, mixed.stride}, first + t, out);
    }
}

// Wide filters have few tiles and much weight, so all threads work on all tiles and read each weight once.
// Narrow ones are the reverse: each thread takes a batch of tiles that stays in its own cache.
enum { WIDE = 128 * 128, BATCH = 24 };

INLINE int is_wide(const filter *f) { return f->inputs * f->outputs >= WIDE; }
INLINE long tile_count(const filter *f, long rows) {
    return ceil_div(rows, f->tile_out * f->dilation) * f->dilation;
}

long scratch_size(const filter *f, long out_rows, long threads) {
    return is_wide(f) ? space(f, tile_count(f, out_rows)) : threads * space(f, BATCH);
}

void convolve(const filter *f, window in, signal out, float *scratch, long threads) {
    long tiles = tile_count(f, out.rows);
    if (is_wide(f)) {
        convolve_tiles(f, in, out, 0, tiles, scratch, threads);
        return;
    }
    long batch = min(BATCH, ceil_div(tiles, threads * ROWS) * ROWS);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long first = 0; first < tiles; first += batch) {
        float *own = scratch + omp_get_thread_num() * space(f, BATCH);
        convolve_tiles(f, in, out, first, min(batch, tiles - first), own, 1);
    }
}

// ---- Snake between its two filters. This follows FilteredSnake in kernels.py. ----

enum { TAPS = 6, REACH = TAPS - 1, ODD = 0, EVEN = 1, STRIP = 96 };

typedef struct {
    long channels;
    float *up, *depth, *down;  // [2, TAPS, channels], [channels], [2, TAPS, channels]
} snake;

INLINE vector sine_squared(vector x) {
    // The period is pi, which is taken off in two parts to keep the precision. 1.5 * 2^23 rounds a float.
    vector turns = (x * 0.318309886f + 0x1.8p23f) - 0x1.8p23f;
    x = x - turns * 3.140625f - turns * 9.67653590e-4f;
    // Taylor's series is within 6e-8 up to pi / 2.
    vector s = x * x, series = s * (-1.f / 39916800) + 1.f / 362880;
    series = ((series * s - 1.f / 5040) * s + 1.f / 120) * s - 1.f / 6;
    vector sine = x + x * s * series;
    return sine * sine;
}

INLINE void load_taps(vector *taps, const snake *s, const float *from, int phase) {
    UNROLLED for (int tap = 0; tap < TAPS; tap++)
        taps[tap] = load(from + (phase * TAPS + tap) * s->channels, s->channels);
}

INLINE vector apply_taps(const vector *taps, const vector *rows) {
    vector sum = taps[0] * rows[0];
    UNROLLED for (int tap = 1; tap < TAPS; tap++) sum += taps[tap] * rows[tap];
    return sum;
}

// One vector of channels for `count` rows. The doubled signal's first sample is in row `first` of the
// even phase and its last in row `final` of the odd one; either may lie outside this strip.
static void snake_strip(const snake *s, long channel, const float **in, float *out, long count, long first,
                        long final) {
    vector rows[STRIP + 2 * REACH], phases[2][STRIP + REACH], taps[2][TAPS];
    vector depth = load(s->depth + channel, s->channels), *odd = phases[ODD], *even = phases[EVEN];
    for (long i = 0; i < count + 2 * REACH; i++) rows[i] = load(in[i] + channel, s->channels);
    for (int phase = ODD; phase <= EVEN; phase++) {
        load_taps(taps[phase], s, s->up + channel, phase);
        for (long i = 0; i < count + REACH; i++) phases[phase][i] = apply_taps(taps[phase], rows + i);
        for (long i = 0; i < count + REACH; i++) phases[phase][i] += depth * sine_squared(phases[phase][i]);
        load_taps(taps[phase], s, s->down + channel, phase);
    }
    for (long i = 0; i <= first; i++) odd[i] = even[i] = even[first];
    for (long i = final; i < count + REACH; i++) odd[i] = even[i] = odd[final];
    for (long i = 0; i < count; i++) {
        vector sum = apply_taps(taps[ODD], odd + i) + apply_taps(taps[EVEN], even + i);
        store(out + i * s->channels + channel, sum, s->channels);
    }
}

void filtered_snake(const snake *s, window in, signal out, long position, long last, long threads) {
    long first = REACH / 2 - position, final = out.rows + (last ? REACH / 2 : REACH);
    long strip = min(STRIP, ceil_div(out.rows, threads));
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < out.rows; row += strip) {
        long count = min(strip, out.rows - row);
        const float *rows[STRIP + 2 * REACH];
        for (long i = 0; i < count + 2 * REACH; i++) rows[i] = window_row(in, row + i, s->channels);
        // Where the channels do not fill their last vector, it overlaps the one before.
        for (long channel = 0; channel < s->channels; channel += LANES)
            snake_strip(s, min(channel, max(s->channels - LANES, 0)), rows, out.data + row * s->channels,
                        count, first - row, final - row);
    }
}
