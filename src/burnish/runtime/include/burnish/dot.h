// The float32 matrix product of one tile, blocked for registers.
#pragma once

#include "tile.h"

namespace burnish {

// The columns in one panel of the packed right operand.
constexpr int PANEL = LANES == 16 ? 32 : 16;

namespace detail {

constexpr int PANEL_VECTORS = PANEL / LANES;

// The rows of one block: its sums, a row of the panel and one element of a must fit the registers.
#if defined(BURNISH_AVX512)
constexpr int BLOCK_ROWS = 8;
#elif defined(BURNISH_AVX2) || defined(__aarch64__)
constexpr int BLOCK_ROWS = 6;
#else
constexpr int BLOCK_ROWS = 2;
#endif

constexpr int BUSY_SUMS = 8;  // independent sums that keep two multiply-add units with a latency of 4 busy

// Where a walk down one column of blocks stands.
struct Cursor {
    float* c;
    const float* a;
    const float* b;
    uintptr_t ahead;  // the next address to prefetch
};

struct Layout {
    int64_t c_row, a_row, b_panel, depth, prefetch_step;
    bool accumulate;
};

template <int HEIGHT, int WIDTH>
BURNISH_INLINE void add_outer_product(floats (&sums)[HEIGHT][WIDTH], const float* a, const float* b, Layout layout) {
    floats row[WIDTH];
#pragma GCC unroll 16
    for (int j = 0; j < WIDTH; j++) {
        row[j] = load(b + j / PANEL_VECTORS * layout.b_panel + j % PANEL_VECTORS * LANES);
        if (HEIGHT > 1) target::keep_in_register(row[j]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < HEIGHT; i++) {
        floats element = splat(a[i * layout.a_row]);
#pragma GCC unroll 16
        for (int j = 0; j < WIDTH; j++) sums[i][j] = target::multiply_add(element, row[j], sums[i][j]);
    }
}

// Computes `count` blocks of HEIGHT rows by WIDTH vectors, one below the other.
// It is not inlined, so that nothing of the kernel around it competes for the registers.
template <int HEIGHT, int WIDTH> static __attribute__((noinline)) void blocks(Cursor& at, int count, Layout layout) {
    for (; count > 0; count--, at.a += HEIGHT * layout.a_row, at.c += HEIGHT * layout.c_row) {
        floats sums[HEIGHT][WIDTH] = {};
        uintptr_t ahead = at.ahead;
        // Unrolling gains nothing here, and tempts GCC to keep an offset for each row and step on the stack.
#pragma GCC unroll 1
        for (int64_t k = 0; k < layout.depth; k++, ahead += layout.prefetch_step) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
            add_outer_product(sums, at.a + k, at.b + k * PANEL, layout);
        }
        at.ahead = ahead;
        float* c = at.c;
#pragma GCC unroll 16
        for (int i = 0; i < HEIGHT; i++, c += layout.c_row)
#pragma GCC unroll 16
            for (int j = 0; j < WIDTH; j++)
                store(c + j * LANES, layout.accumulate ? load(c + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

// The same for one panel and a height, at most TALLEST, that is only known at run time.
template <int TALLEST> BURNISH_INLINE void blocks_of(int height, Cursor& at, int count, Layout layout) {
    if (height == TALLEST) blocks<TALLEST, PANEL_VECTORS>(at, count, layout);
    else if constexpr (TALLEST > 1) blocks_of<TALLEST - 1>(height, at, count, layout);
}

// Too few rows to keep the units busy on one panel take several at once. Returns the number of columns done.
template <int ROWS, int COLUMNS, int HEIGHT = 1>
BURNISH_INLINE int thin(float* c, const float* a, const float* b, int rows, int columns, Layout layout) {
    constexpr int PANELS = BUSY_SUMS / (HEIGHT * PANEL_VECTORS), SPAN = PANELS * PANEL;
    if constexpr (HEIGHT > ROWS || PANELS < 2) {
        return 0;
    } else {
        if (rows != HEIGHT) return thin<ROWS, COLUMNS, HEIGHT + 1>(c, a, b, rows, columns, layout);
        int n = 0;
        for (; COLUMNS >= SPAN && n + SPAN <= columns; n += SPAN, b += PANELS * layout.b_panel) {
            Cursor at{c + n, a, b, uintptr_t(b + PANELS * layout.b_panel)};
            blocks<HEIGHT, PANELS * PANEL_VECTORS>(at, 1, layout);
        }
        return n;
    }
}

}  // namespace detail

// c[rows x columns] = a[rows x depth] * b, or with `accumulate`, c += that product, which is summed from zero.
//
// ROWS and COLUMNS bound rows and columns. Element (k, n) of b is b[n / PANEL * b_panel + k * PANEL + n % PANEL].
// Both b and c hold whole panels; no row of a or c past `rows` is touched.
//
// One panel stays in the nearest cache while all of a passes by it, and meanwhile the next panel is prefetched.
template <int ROWS, int COLUMNS>
BURNISH_INLINE void dot(float* c, int64_t c_row, const float* a, int64_t a_row, const float* b, int64_t b_panel,
                        int rows, int columns, int depth, bool accumulate) {
    using namespace detail;
    if (rows <= 0) return;
    // Blocks of nearly equal height: 128 rows are 18 x 6 + 4 x 5, since a last block of 2 would leave the units idle.
    constexpr int TALLEST = ROWS < BLOCK_ROWS ? ROWS : BLOCK_ROWS;
    int count = (rows + TALLEST - 1) / TALLEST, height = (rows + count - 1) / count, lower = count * height - rows;
    Layout layout{c_row, a_row, b_panel, depth, (PANEL * int(sizeof(float)) + count - 1) / count, accumulate};
    for (int n = thin<ROWS, COLUMNS>(c, a, b, rows, columns, layout); n < columns; n += PANEL) {
        const float* panel = b + n / PANEL * b_panel;
        Cursor at{c + n, a, panel, uintptr_t(panel + b_panel)};
        blocks_of<TALLEST>(height, at, count - lower, layout);
        if (lower > 0) blocks_of<TALLEST>(height - 1, at, lower, layout);
    }
}

// The same for a b that is not packed, and whose element (k, n) is b[n * b_column + k]. It suits very few rows.
template <class S>
BURNISH_INLINE void dot_of_lines(float* c, int64_t c_row, const float* a, int64_t a_row, const S* b, int64_t b_column,
                                 int rows, int columns, int depth, bool accumulate) {
    for (int n = 0; n < columns; n++, b += b_column)
        for (int i = 0; i < rows; i++) {
            floats sums = {};
            each_vector(0, depth, [&](int64_t k, int count) BURNISH_BODY {
                fetch_ahead(b + k);
                sums += load(a + i * a_row + k, count) * load(b + k, count);
            });
            const float sum = across(sums, [](auto x, auto y) { return x + y; });
            c[i * c_row + n] = accumulate ? c[i * c_row + n] + sum : sum;
        }
}

}  // namespace burnish
