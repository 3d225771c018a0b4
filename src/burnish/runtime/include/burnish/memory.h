// Moves between storage types and compute types. No address needs to be aligned.
//
//     stored as                             computed as
//     float, bf16, f16                      float
//     int8_t, uint8_t, int16_t, int32_t     int32_t
//     int64_t                               int64_t
//     bool                                  bool, or mask
#pragma once

#include "vector.h"

namespace burnish {

struct bf16 {
    uint16_t bits;
};
struct f16 {
    uint16_t bits;
};

// The float that is nearest to x among those that a bf16 holds; ties go to even.
BURNISH_INLINE words round_to_bf16(floats x) {
    words bits = words(x);
    return select(x != x, words{} + 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

template <class S> BURNISH_INLINE auto load(const S* p) {
    if constexpr (same<S, bf16>) return floats(words(target::read_widened<uint16_t>(p)) << 16);
    else if constexpr (same<S, f16>) return target::from_half(target::read<uint16_t>(p));
    else if constexpr (same<S, bool>) return mask(target::read_widened<uint8_t>(p) != 0);
    else if constexpr (sizeof(S) < 4) return target::read_widened<S>(p);
    else return target::read<S>(p);
}

template <class S> using Loaded = decltype(load(static_cast<const S*>(nullptr)));

template <class S> BURNISH_INLINE void store(S* p, Loaded<S> v) {
    if constexpr (same<S, bf16>) target::write<uint16_t>(p, convert<uint16_t>(round_to_bf16(v) >> 16));
    else if constexpr (same<S, f16>) target::write<uint16_t>(p, target::to_half(v));
    else if constexpr (same<S, bool>) store(reinterpret_cast<uint8_t*>(p), v & 1);
    else if constexpr (sizeof(S) == 1) target::write<S>(p, convert<S>(convert<int16_t>(v)));
    else target::write<S>(p, convert<S>(v));
}

template <class S> BURNISH_INLINE auto get(const S* p) {
    if constexpr (same<S, bf16>) return bit_cast<float>(uint32_t(p->bits) << 16);
    else if constexpr (same<S, f16>) return float(target::from_half(vec<uint16_t>{p->bits})[0]);
    else if constexpr (same<S, bool>) return *reinterpret_cast<const uint8_t*>(p) != 0;
    else return +*p;
}

template <class S> BURNISH_INLINE void put(S* p, decltype(get(p)) x) {
    if constexpr (same<S, bf16>) p->bits = round_to_bf16(splat(x))[0] >> 16;
    else if constexpr (same<S, f16>) p->bits = target::to_half(splat(x))[0];
    else *p = S(x);
}

// The first count elements, then zeros. Nothing past them is touched; count may have any value.
template <class S> BURNISH_INLINE Loaded<S> load(const S* p, int64_t count) {
    if (count >= LANES) return load(p);
    if constexpr (sizeof(S) == 4 && target::MASKED_MOVES) {
        return target::read_some(p, count < 0 ? 0 : int(count));
    } else {
        S part[LANES] = {};
        for (int i = 0; i < count; i++) part[i] = p[i];
        return load(part);
    }
}

template <class S> BURNISH_INLINE void store(S* p, Loaded<S> v, int64_t count) {
    if (count >= LANES) return store(p, v);
    if constexpr (sizeof(S) == 4 && target::MASKED_MOVES) {
        target::write_some(p, v, count < 0 ? 0 : int(count));
    } else {
        S whole[LANES];
        store(whole, v);
        for (int i = 0; i < count; i++) p[i] = whole[i];
    }
}

// Lanes that are off read a zero from elsewhere, so that there is no branch to mispredict.
template <class S> BURNISH_INLINE Loaded<S> gather(const S* p, vec<int64_t> offsets, mask on) {
    static constexpr S zero{};
    auto at = [&](int i) { return on[i] ? p + offsets[i] : &zero; };
    if constexpr (same<S, f16>) return target::from_half(generate([&](int i) { return at(i)->bits; }));
    else if constexpr (same<S, bool>) return generate([&](int i) { return -int32_t(get(at(i))); });
    else return generate([&](int i) { return get(at(i)); });
}

// Each lane's entry of a table of SIZE, a power of two, by the low bits of its code.
template <int SIZE, class S> BURNISH_INLINE floats pick(const S* table, vec<int32_t> codes) {
#if defined(__clang__)
    return generate([&](int i) { return get(table + (codes[i] & (SIZE - 1))); });
#else
    if constexpr (SIZE < LANES) return __builtin_shuffle(load(table, SIZE), codes & (SIZE - 1));
    else if constexpr (SIZE == LANES) return __builtin_shuffle(load(table), codes);
    else if constexpr (SIZE == 2 * LANES) return __builtin_shuffle(load(table), load(table + LANES), codes);
    else return (codes & SIZE / 2) == 0 ? pick<SIZE / 2>(table, codes) : pick<SIZE / 2>(table + SIZE / 2, codes);
#endif
}

template <class S> BURNISH_INLINE void scatter(S* p, vec<int64_t> offsets, Loaded<S> v, mask on) {
    S whole[LANES];
    store(whole, v);
    for (int i = 0; i < LANES; i++)
        if (on[i]) p[offsets[i]] = whole[i];
}

BURNISH_INLINE void atomic_add(float* p, float x) {
    float seen, sum;
    __atomic_load(p, &seen, __ATOMIC_RELAXED);
    do sum = seen + x;
    while (!__atomic_compare_exchange(p, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

// The value that x would have after being stored as S and loaded again.
template <class S, class V> BURNISH_INLINE V narrow(V x) {
    constexpr int spare = sizeof(S) < 4 ? 32 - 8 * sizeof(S) : 0;
    if constexpr (spare == 0) return x;
    else if constexpr (!is_vector<V>) return narrow<S>(splat(x))[0];
    else if constexpr (same<S, bf16>) return floats(round_to_bf16(x));
    else if constexpr (same<S, f16>) return target::from_half(target::to_half(x));
    else if constexpr (same<S, uint8_t>) return x & 0xff;
    else return vec<int32_t>(words(x) << spare) >> spare;
}

}  // namespace burnish
