// One tile of a convolution, blocked for registers. Weights are broadcast, and pixels are loaded where they lie.
#pragma once

#include "memory.h"

namespace burnish {

// Where one term of the sums finds its weight and its pixels.
struct Term {
    int64_t weight, pixel;
};

// Where one vector of columns finds its pixels and leaves its sums.
struct Strip {
    int64_t pixel, sum;
};

template <int MOST> struct Terms {
    Term all[MOST];
    int count = 0;
    int64_t farthest = -(int64_t(1) << 62);

    BURNISH_INLINE void add(int64_t weight, int64_t pixel) {
        all[count++] = {weight, pixel};
        farthest = pixel > farthest ? pixel : farthest;
    }
};

template <int MOST> struct Strips {
    Strip all[MOST];
    int count = 0;

    BURNISH_INLINE void add(int64_t pixel, int64_t sum, int64_t length) {
        for (int64_t i = 0; i < length; i += LANES) all[count++] = {pixel + i, sum + i};
    }
};

namespace detail {

// A block's sums, one row of its pixels and one weight must fit the registers.
#if defined(BURNISH_AVX512)
constexpr int SLIDE_ROWS = 8, SLIDE_SUMS = 24;
#elif defined(__aarch64__)
constexpr int SLIDE_ROWS = 4, SLIDE_SUMS = 20;  // there GCC loads the weights of all rows at once
#elif defined(BURNISH_AVX2)
constexpr int SLIDE_ROWS = 4, SLIDE_SUMS = 12;
#else
constexpr int SLIDE_ROWS = 4, SLIDE_SUMS = 8;
#endif

// Terms that are summed from zero. Their pixels stay in the nearest cache, and two short sums are more exact.
constexpr int CHUNK = 192;

struct Operands {
    float* sums;
    const float *weights, *pixels;
    int64_t pixel_count;
};

// Blocks of HEIGHT rows by WIDTH strips, one below the other. With NEAR_END, nothing past the last pixel is touched.
template <int HEIGHT, int WIDTH, bool NEAR_END, int64_t SUM_ROW, int64_t WEIGHT_ROW>
static __attribute__((noinline)) void slide_blocks(const Operands& in, int first_row, int last_row, const Strip* strips,
                                                   const Term* first, const Term* last, bool accumulate) {
    const float* pixels[WIDTH];
#pragma GCC unroll 16
    for (int j = 0; j < WIDTH; j++) pixels[j] = in.pixels + strips[j].pixel;
    for (int64_t row = first_row; row < last_row; row += HEIGHT) {
        floats sums[HEIGHT][WIDTH] = {};
        const float* weights = in.weights + row * WEIGHT_ROW;
#pragma GCC unroll 1
        for (const Term* term = first; term < last; term++) {
            floats line[WIDTH];
#pragma GCC unroll 16
            for (int j = 0; j < WIDTH; j++) {
                const float* p = pixels[j] + term->pixel;
                line[j] = NEAR_END ? load(p, in.pixels + in.pixel_count - p) : load(p);
                if (HEIGHT > 1) target::keep_in_register(line[j]);
            }
            const float* column = weights + term->weight;
#pragma GCC unroll 16
            for (int i = 0; i < HEIGHT; i++) {
                floats weight = splat(column[i * WEIGHT_ROW]);
#pragma GCC unroll 16
                for (int j = 0; j < WIDTH; j++) sums[i][j] = target::multiply_add(weight, line[j], sums[i][j]);
            }
        }
#pragma GCC unroll 16
        for (int j = 0; j < WIDTH; j++) {
            float* c = in.sums + row * SUM_ROW + strips[j].sum;
#pragma GCC unroll 16
            for (int i = 0; i < HEIGHT; i++, c += SUM_ROW) store(c, accumulate ? load(c) + sums[i][j] : sums[i][j]);
        }
    }
}

// The tallest blocks first, and then lower ones for the rows that are left.
template <int HEIGHT, int WIDTH, bool NEAR_END, int64_t SUM_ROW, int64_t WEIGHT_ROW, class... Rest>
BURNISH_INLINE void slide_rows(const Operands& in, int done, int rows, Rest... rest) {
    int stop = rows - rows % HEIGHT;
    if (done < stop) slide_blocks<HEIGHT, WIDTH, NEAR_END, SUM_ROW, WEIGHT_ROW>(in, done, stop, rest...);
    if constexpr (HEIGHT > 1) slide_rows<HEIGHT / 2, WIDTH, NEAR_END, SUM_ROW, WEIGHT_ROW>(in, stop, rows, rest...);
}

// The same for the strips.
template <int HEIGHT, int WIDTH, bool NEAR_END, int64_t SUM_ROW, int64_t WEIGHT_ROW, class T>
BURNISH_INLINE void slide_strips(const Operands& in, int rows, const Strip* strip, const Strip* stop, const T& terms,
                                 bool accumulate) {
    for (; stop - strip >= WIDTH; strip += WIDTH) {
        for (int k = 0; k == 0 || k < terms.count; k += CHUNK) {
            const Term* last = terms.all + (k + CHUNK < terms.count ? k + CHUNK : terms.count);
            slide_rows<HEIGHT, WIDTH, NEAR_END, SUM_ROW, WEIGHT_ROW>(in, 0, rows, strip, terms.all + k, last,
                                                                     accumulate || k > 0);
        }
    }
    if constexpr (WIDTH > 1)
        slide_strips<HEIGHT, (WIDTH + 1) / 2, NEAR_END, SUM_ROW, WEIGHT_ROW>(in, rows, strip, stop, terms, accumulate);
}

}  // namespace detail

// For each row below `rows`, which ROWS bounds, and each lane of each strip:
//
//     sums[row * SUM_ROW + strip.sum + lane] = the sum over all terms of
//         weights[row * WEIGHT_ROW + term.weight] * pixels[strip.pixel + term.pixel + lane]
//
// With `accumulate` that is added to what was there. A pixel from `pixel_count` on is not read, and counts as zero.
template <int ROWS, int64_t SUM_ROW, int64_t WEIGHT_ROW, int STRIPS, int TERMS>
BURNISH_INLINE void slide(float* sums, const float* weights, const float* pixels, int64_t pixel_count, int rows,
                          const Strips<STRIPS>& strips, const Terms<TERMS>& terms, bool accumulate) {
    using namespace detail;
    constexpr int HEIGHT = ROWS >= SLIDE_ROWS ? SLIDE_ROWS : ROWS >= 4 ? 4 : ROWS >= 2 ? 2 : 1;
    constexpr int ROOM = SLIDE_SUMS / (HEIGHT < 4 ? HEIGHT + 1 : HEIGHT), WIDTH = ROOM < 8 ? ROOM : 8;
    Operands in{sums, weights, pixels, pixel_count};
    const Strip *safe = strips.all, *stop = safe + strips.count;
    while (safe < stop && safe->pixel + terms.farthest + LANES <= pixel_count) safe++;
    slide_strips<HEIGHT, WIDTH, false, SUM_ROW, WEIGHT_ROW>(in, rows, strips.all, safe, terms, accumulate);
    slide_strips<HEIGHT, 1, true, SUM_ROW, WEIGHT_ROW>(in, rows, safe, stop, terms, accumulate);
}

}  // namespace burnish
