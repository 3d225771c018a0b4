// Moves of only some lanes, and of every so many elements. Nothing before the first or past the last is touched.
#pragma once

#include "memory.h"

namespace burnish {

// Consecutive elements, with zeros where `on` is false.
template <class S> BURNISH_INLINE Loaded<S> load_where(const S* p, mask on) {
    if (!any(~on)) return load(p);
    if (!any(on)) return Loaded<S>{};  // a masked move is slow where no memory is mapped
    if constexpr (sizeof(S) == 4 && target::MASKED_MOVES) return target::read_some(p, on);
    else return gather(p, iota(), on);
}

template <class S> BURNISH_INLINE void store_where(S* p, Loaded<S> v, mask on) {
    if (!any(~on)) store(p, v);
    else if (!any(on)) return;
    else if constexpr (sizeof(S) == 4 && target::MASKED_MOVES) target::write_some(p, v, on);
    else scatter(p, iota(), v, on);
}

namespace detail {

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, int... I> BURNISH_INLINE V picked(V a, V b, Indices<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a == b){Pick::at(I)...});
#endif
}

// b holds consecutive elements from FIRST on. The lanes whose multiple of STEP is among them take it.
template <int STEP, int FIRST> struct Thinning {
    static constexpr int at(int i) { return unsigned(i * STEP - FIRST) < LANES ? LANES + i * STEP - FIRST : i; }
};

// The result holds consecutive elements from FIRST on. b holds every STEPth, beginning with PART.
template <int STEP, int FIRST, int PART> struct Spreading {
    static constexpr int at(int i) { return (FIRST + i) % STEP == PART ? LANES + (FIRST + i) / STEP : i; }
};

template <int STEP, int FIRST, int PART = 0, class V>
BURNISH_INLINE V interleaved(const V (&parts)[STEP], V so_far = V{}) {
    so_far = picked<Spreading<STEP, FIRST, PART>>(so_far, parts[PART], AllLanes{});
    if constexpr (PART + 1 == STEP) return so_far;
    else return interleaved<STEP, FIRST, PART + 1>(parts, so_far);
}

}  // namespace detail

// Every STEPth element, for STEP up to LANES.
template <int STEP, int FIRST = 0, class S>
BURNISH_INLINE Loaded<S> load_every(const S* p, Loaded<S> so_far = Loaded<S>{}) {
    constexpr int LAST = (LANES - 1) * (STEP - 1);  // where the vector begins that ends with the last element
    if constexpr (sizeof(S) == 8 && STEP > 2) return gather(p, iota() * STEP, splat(true));
    so_far = detail::picked<detail::Thinning<STEP, FIRST>>(so_far, load(p + FIRST), AllLanes{});
    if constexpr (FIRST == LAST) return so_far;
    else return load_every<STEP, (FIRST + LANES < LAST ? FIRST + LANES : LAST)>(p, so_far);
}

// The same with zeros where `on` is false, which it must not be everywhere.
template <int STEP, int FIRST = 0, class S>
BURNISH_INLINE Loaded<S> load_some(const S* p, mask on, Loaded<S> so_far = Loaded<S>{}) {
    using namespace detail;
    if constexpr (sizeof(S) != 4 || !target::MASKED_MOVES) {
        return gather(p, iota() * STEP, on);
    } else if constexpr (FIRST >= STEP * LANES) {
        return so_far;
    } else {
        auto part = target::read_some(p + FIRST, picked<Spreading<STEP, FIRST, 0>>(mask{}, on, AllLanes{}));
        return load_some<STEP, FIRST + LANES>(p, on, picked<Thinning<STEP, FIRST>>(so_far, part, AllLanes{}));
    }
}

template <int STEP, class S> BURNISH_INLINE Loaded<S> load_every_where(const S* p, mask on) {
    return !any(~on) ? load_every<STEP>(p) : any(on) ? load_some<STEP>(p, on) : Loaded<S>{};
}

// The first `count` of them, then zeros.
template <int STEP, int FIRST = 0, class S>
BURNISH_INLINE Loaded<S> load_every_of(const S* p, int count, Loaded<S> so_far = Loaded<S>{}) {
    if (FIRST == 0 && count >= LANES) return load_every<STEP>(p);
    if constexpr (sizeof(S) != 4 || !target::MASKED_MOVES) {
        return load_some<STEP>(p, first(count));
    } else {
        auto part = load(p + FIRST, (count - 1) * STEP + 1 - FIRST);
        so_far = detail::picked<detail::Thinning<STEP, FIRST>>(so_far, part, AllLanes{});
        if constexpr (FIRST + LANES >= STEP * LANES) return so_far;
        else return load_every_of<STEP, FIRST + LANES>(p, count, so_far);
    }
}

// p[lane * STEP + part] = parts[part][lane], for the first `count` lanes.
template <int FIRST = 0, int STEP, class S>
BURNISH_INLINE void interleave(S* p, const Loaded<S> (&parts)[STEP], int count = LANES) {
    store(p + FIRST, detail::interleaved<STEP, FIRST>(parts), count * STEP - FIRST);
    if constexpr (FIRST + LANES < STEP * LANES) interleave<FIRST + LANES>(p, parts, count);
}

// The same where on[part][lane] is true.
template <int FIRST = 0, int STEP, class S>
BURNISH_INLINE void interleave(S* p, const Loaded<S> (&parts)[STEP], const mask (&on)[STEP]) {
    store_where(p + FIRST, detail::interleaved<STEP, FIRST>(parts), detail::interleaved<STEP, FIRST>(on));
    if constexpr (FIRST + LANES < STEP * LANES) interleave<FIRST + LANES>(p, parts, on);
}

}  // namespace burnish
