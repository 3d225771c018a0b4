// What the loops over a tile need beside arithmetic.
#pragma once

#include "math.h"
#include "memory.h"

#define BURNISH_BODY __attribute__((always_inline))

namespace burnish {

using detail::INFINITE;
constexpr float NOT_A_NUMBER = __builtin_nanf("");

BURNISH_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Whether a bit is set for any of the 64 stretches that a tile meets.
BURNISH_INLINE bool is_marked(uint64_t marks, int64_t stretch, int64_t trip, int64_t tile) {
    const int64_t low = trip * tile / stretch, high = least((trip * tile + tile - 1) / stretch, 63);
    return marks >> low << (63 - high + low);
}

template <class V> BURNISH_INLINE V rsqrt_(V x) { return 1.0f / sqrt_(x); }

// For memory that is read once and in order. The processor's own prefetching stops at the end of each page.
BURNISH_INLINE void fetch_ahead(const void* p) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(p) + 4096));
}

// Calls body(position, count) for each vector. Whole ones get a constant count, so that their masks fold away.
template <class F> BURNISH_INLINE void each_vector(int64_t start, int64_t stop, F body) {
    const int rest = (stop - start) % LANES;
    for (; start + LANES <= stop; start += LANES) body(start, LANES);
    if (rest > 0) body(stop - rest, rest);
}

template <class T> BURNISH_INLINE vec<T> ramp(int64_t start, int64_t step) { return T(start) + to<T>(iota()) * T(step); }

// Combines all lanes, as a tree.
template <int STEP = LANES / 2, class V, class F> BURNISH_INLINE auto across(V v, F combine) {
    if constexpr (STEP == 0) return v[0];
    else return across<STEP / 2>(V(combine(v, rotate<STEP>(v))), combine);
}

// An index that was read from a tensor. One that is out of range becomes zero, and is a failure where it is used.
template <class V, class M> BURNISH_INLINE V checked(V index, int64_t extent, M used, int& failed) {
    M valid = le(V{}, index) & lt(index, V{} + extent);
    if (any(M(used & logical_not(valid)))) failed = 1;
    return select(valid, index, V{});
}

}  // namespace burnish
