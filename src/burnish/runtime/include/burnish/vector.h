// Comparisons, selection, integer arithmetic and casts on the compute types: float, int32_t, int64_t and bool.
#pragma once

#include "target.h"

namespace burnish {

template <class V, class = void> constexpr bool is_vector = false;
template <class V> constexpr bool is_vector<V, decltype(void(V{}[0]))> = true;

BURNISH_INLINE vec<int64_t> iota() {
    return generate([](int i) { return int64_t(i); });
}

template <class V> BURNISH_INLINE auto lane(V v, int i) { return v[i]; }

BURNISH_INLINE bool any(bool x) { return x; }
BURNISH_INLINE bool any(mask m) { return target::any_lane(m); }

// Lane i of the result is lane STEP * i + START of a followed by b.
template <int STEP, int START, class V, int... I> BURNISH_INLINE V shuffle(V a, V b, Indices<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (STEP * I + START)...);
#else
    return __builtin_shuffle(a, b, decltype(a == b){(STEP * I + START)...});
#endif
}

// Lane i of the result is lane (i + N) % LANES.
template <int N, class V> BURNISH_INLINE V rotate(V v) { return shuffle<1, N & (LANES - 1)>(v, v, AllLanes{}); }

// A vector of int64_t fills two registers. GCC would compare it lane by lane, so it is compared by halves.
template <class V, class F> BURNISH_INLINE auto compare(V a, V b, F holds) {
    if constexpr (same<V, vec<int64_t>>) {
        struct Halves {
            Vector<int64_t, LANES / 2>::type low, high;
        };
        Halves x = bit_cast<Halves>(a), y = bit_cast<Halves>(b);
        return shuffle<2, 0>(mask(holds(x.low, y.low)), mask(holds(x.high, y.high)), AllLanes{});
    } else {
        return holds(a, b);
    }
}

template <class V> BURNISH_INLINE auto lt(V a, V b) { return compare(a, b, [](auto x, auto y) { return x < y; }); }
template <class V> BURNISH_INLINE auto le(V a, V b) { return compare(a, b, [](auto x, auto y) { return x <= y; }); }
template <class V> BURNISH_INLINE auto eq(V a, V b) { return compare(a, b, [](auto x, auto y) { return x == y; }); }
template <class V> BURNISH_INLINE auto ne(V a, V b) { return compare(a, b, [](auto x, auto y) { return x != y; }); }

BURNISH_INLINE bool logical_not(bool x) { return !x; }
BURNISH_INLINE mask logical_not(mask m) { return ~m; }

template <class V> BURNISH_INLINE V select(bool on, V a, V b) { return on ? a : b; }
template <class V> BURNISH_INLINE V select(mask on, V a, V b) {
    if constexpr (same<V, vec<int64_t>>) return b ^ ((a ^ b) & convert<int64_t>(on));
    else return on ? a : b;
}

template <class V> BURNISH_INLINE V maximum(V a, V b) { return select(lt(a, b), b, a); }
template <class V> BURNISH_INLINE V minimum(V a, V b) { return select(lt(b, a), b, a); }
template <class V> BURNISH_INLINE V abs_(V x) { return select(lt(x, V{}), -x, x); }

// A NaN in either operand reaches the result: a lane of all ones is a NaN.
BURNISH_INLINE floats maximum(floats a, floats b) { return floats(mask(target::at_least(a, b)) | (b != b)); }
BURNISH_INLINE floats minimum(floats a, floats b) { return floats(mask(target::at_most(a, b)) | (b != b)); }
BURNISH_INLINE float maximum(float a, float b) { return b != b ? b : b > a ? b : a; }
BURNISH_INLINE float minimum(float a, float b) { return b != b ? b : b < a ? b : a; }
BURNISH_INLINE floats abs_(floats x) { return target::magnitude(x); }
BURNISH_INLINE float abs_(float x) { return __builtin_fabsf(x); }

// Lanes of padding hold anything, so the two divisors that can trap, 0 and -1, never reach the machine's division.
template <class V> BURNISH_INLINE V trunc_div(V a, V b) {
    if constexpr (is_vector<V>) return generate([=](int i) { return trunc_div(a[i], b[i]); });
    else return b == 0 ? 0 : b == -1 ? V(-uint64_t(a)) : a / b;
}

template <class V> BURNISH_INLINE V trunc_mod(V a, V b) {
    if constexpr (is_vector<V>) return generate([=](int i) { return trunc_mod(a[i], b[i]); });
    else return b == 0 || b == -1 ? 0 : a % b;
}

// As in PyTorch, a count that is negative or too large shifts every bit out.
template <class V> BURNISH_INLINE V largest_shift() {
    return V{} + int32_t(8 * sizeof(V) / (is_vector<V> ? LANES : 1) - 1);
}

template <class V> BURNISH_INLINE V shift_left(V x, V count) {
    V valid = count & largest_shift<V>();
    return select(eq(count, valid), x << valid, V{});
}

template <class V> BURNISH_INLINE V shift_right(V x, V count) {
    return x >> select(eq(count, count & largest_shift<V>()), count, largest_shift<V>());
}

template <class T, class V> BURNISH_INLINE auto to(V x) {
    if constexpr (is_vector<V>) return convert<T>(x);
    else return T(x);
}

template <class T> BURNISH_INLINE T from_bool(bool x) { return T(x); }
template <class T> BURNISH_INLINE vec<T> from_bool(mask m) { return convert<T>(-m); }

}  // namespace burnish
