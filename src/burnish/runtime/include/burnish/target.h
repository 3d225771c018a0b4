// The vector types, and the few instructions that the compilers' vector extensions do not reach.
//
// They are written as one line of assembly each: that reads the same to GCC and Clang, whose builtins differ, and
// spares each kernel the half second that <immintrin.h> takes to parse.
#pragma once

#include <stdint.h>

// Vectors wider than a register never cross a library's boundary, so their calling convention does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"

#define BURNISH_INLINE inline __attribute__((always_inline))

// A kernel whose tiles were cut for narrower vectors than the machine has says so, by defining BURNISH_MOST_LANES.
#ifndef BURNISH_MOST_LANES
#define BURNISH_MOST_LANES 16
#endif
#if defined(__AVX512F__) && BURNISH_MOST_LANES >= 16
#define BURNISH_AVX512
#endif
#if defined(__AVX2__) && BURNISH_MOST_LANES >= 8
#define BURNISH_AVX2
#endif

namespace burnish {

template <int... I> struct Indices {};

#if defined(BURNISH_AVX512)
constexpr int LANES = 16;
using AllLanes = Indices<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#elif defined(BURNISH_AVX2)
constexpr int LANES = 8;
using AllLanes = Indices<0, 1, 2, 3, 4, 5, 6, 7>;
#else
constexpr int LANES = 4;
using AllLanes = Indices<0, 1, 2, 3>;
#endif

template <class T, int N> struct Vector {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T> using vec = typename Vector<T, LANES>::type;
using mask = vec<int32_t>;  // each lane is 0 or -1
using floats = vec<float>;
using words = vec<uint32_t>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class To, class From> BURNISH_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class T, class V> BURNISH_INLINE vec<T> convert(V v) { return __builtin_convertvector(v, vec<T>); }

// The vector {f(0), f(1), ...}, built in registers.
template <class F, int... I> BURNISH_INLINE auto generate(F f, Indices<I...>) { return vec<decltype(f(0))>{f(I)...}; }
template <class F> BURNISH_INLINE auto generate(F f) { return generate(f, AllLanes{}); }

// Subtracting zero keeps every value as it is, -0.0 too.
BURNISH_INLINE floats splat(float x) { return x - floats{}; }
BURNISH_INLINE vec<int32_t> splat(int32_t x) { return x - vec<int32_t>{}; }
BURNISH_INLINE vec<int64_t> splat(int64_t x) { return x - vec<int64_t>{}; }
BURNISH_INLINE mask splat(bool x) { return splat(-int32_t(x)); }

// The mask of the lanes below count.
template <int... I> BURNISH_INLINE mask first(int64_t count, Indices<I...>) {
    return mask{I...} < int32_t(count < 0 ? 0 : count > LANES ? LANES : count);
}
BURNISH_INLINE mask first(int64_t count) { return first(count, AllLanes{}); }

namespace target {

// a * b + c, rounded once where the machine can, whatever -ffp-contract says.
BURNISH_INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif defined(BURNISH_AVX512)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(BURNISH_AVX2) && defined(__FMA__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
    return __builtin_aarch64_fmav4sf(a, b, c);
#else
    return a * b + c;
#endif
}

// A product that the compiler cannot fuse with the sum that it goes into. It costs no instruction.
template <class V> BURNISH_INLINE V rounded(V x) {
#if defined(__AVX__)
    asm("" : "+v"(x));
#elif defined(__aarch64__)
    asm("" : "+w"(x));
#elif !defined(__x86_64__)
    asm("" : "+m"(x));
#endif
    return x;
}

// Stops GCC from loading x again for each of its uses, which makes a matrix product wait for the load units.
BURNISH_INLINE void keep_in_register([[maybe_unused]] floats& x) {
#if defined(__AVX__)
    asm("" : "+v"(x));
#endif
}

BURNISH_INLINE floats square_root(floats x) {
#if defined(__AVX__)
    asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif defined(__SSE2__)
    asm("sqrtps %1, %0" : "=x"(x) : "x"(x));
#elif defined(__aarch64__)
    asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
    x = generate([=](int i) { return __builtin_sqrtf(x[i]); });
#endif
    return x;
}

// Both keep a NaN in x. One in the bound may be lost.
BURNISH_INLINE floats at_least(floats x, floats bound) {
#if defined(__AVX__)
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
#else
    return bound > x ? bound : x;
#endif
}

BURNISH_INLINE floats at_most(floats x, floats bound) {
#if defined(__AVX__)
    asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
#else
    return bound < x ? bound : x;
#endif
}

BURNISH_INLINE floats magnitude(floats x) { return floats(words(x) & 0x7fffffff); }
BURNISH_INLINE floats with_sign(floats positive, floats of) { return floats(words(positive) | (words(of) & 1u << 31)); }

enum Rounding { NEAREST, DOWN, UP, TO_ZERO };  // in x86's order

template <Rounding MODE> BURNISH_INLINE floats rounded(floats x) {
#if defined(BURNISH_AVX512)
    asm("vrndscaleps %2, %1, %0" : "=v"(x) : "v"(x), "i"(MODE | 8));
#elif defined(__AVX__)
    asm("vroundps %2, %1, %0" : "=x"(x) : "x"(x), "i"(MODE | 8));
#elif defined(__aarch64__)
    if (MODE == NEAREST) asm("frintn %0.4s, %1.4s" : "=w"(x) : "w"(x));
    if (MODE == DOWN) asm("frintm %0.4s, %1.4s" : "=w"(x) : "w"(x));
    if (MODE == UP) asm("frintp %0.4s, %1.4s" : "=w"(x) : "w"(x));
    if (MODE == TO_ZERO) asm("frintz %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
    floats size = magnitude(x), whole = size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size;
    mask away = MODE == DOWN ? x < 0 : MODE == UP ? x > 0 : mask{};
    if (MODE != NEAREST) whole += convert<float>(((whole > size) & ~away) - ((whole < size) & away));
    x = with_sign(whole, x);
#endif
    return x;
}

BURNISH_INLINE bool any_lane(mask m) {
#if defined(BURNISH_AVX512)
    uint16_t found;
    asm("vptestmd %1, %1, %0" : "=k"(found) : "v"(m));
#elif defined(BURNISH_AVX2)
    int found;
    asm("vmovmskps %1, %0" : "=r"(found) : "x"(m));
#else
    auto halves = bit_cast<Vector<uint64_t, 2>::type>(m);
    uint64_t found = halves[0] | halves[1];
#endif
    return found != 0;
}

// LANES elements in memory, at any address and under any alias.
template <class T> using Bytes = unsigned char[sizeof(T) * LANES];

template <class T> BURNISH_INLINE vec<T> read(const void* p) {
    typedef vec<T> Unaligned __attribute__((aligned(1), may_alias));
    return *static_cast<const Unaligned*>(p);
}

template <class T> BURNISH_INLINE void write(void* p, vec<T> v) {
    typedef vec<T> Unaligned __attribute__((aligned(1), may_alias));
    *static_cast<Unaligned*>(p) = v;
}

// Reads 8-bit or 16-bit integers into 32-bit lanes. GCC would do it by halves, or lane by lane.
template <class T> BURNISH_INLINE vec<int32_t> read_widened(const void* p) {
#if defined(BURNISH_AVX2)
    vec<int32_t> v;
    auto& memory = *static_cast<const Bytes<T>*>(p);
    if constexpr (same<T, int8_t>) asm("vpmovsxbd %1, %0" : "=v"(v) : "m"(memory));
    if constexpr (same<T, uint8_t>) asm("vpmovzxbd %1, %0" : "=v"(v) : "m"(memory));
    if constexpr (same<T, int16_t>) asm("vpmovsxwd %1, %0" : "=v"(v) : "m"(memory));
    if constexpr (same<T, uint16_t>) asm("vpmovzxwd %1, %0" : "=v"(v) : "m"(memory));
    return v;
#else
    if constexpr (sizeof(T) == 1) return convert<int32_t>(convert<int16_t>(read<T>(p)));
    else return convert<int32_t>(read<T>(p));
#endif
}

// Masked moves of 32-bit elements, which do not fault on the lanes that are off.
// `which` is a mask, or a count of lanes below LANES.
#if defined(BURNISH_AVX512)
constexpr bool MASKED_MOVES = true;
BURNISH_INLINE uint16_t switches(int count) { return (1 << count) - 1; }
BURNISH_INLINE uint16_t switches(mask on) {
    uint16_t bits;
    asm("vptestmd %1, %1, %0" : "=k"(bits) : "v"(on));
    return bits;
}
template <class T, class M> BURNISH_INLINE vec<T> read_some(const T* p, M which) {
    vec<T> v;
    asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const Bytes<T>*)p), "Yk"(switches(which)));
    return v;
}
template <class T, class M> BURNISH_INLINE void write_some(T* p, vec<T> v, M which) {
    asm("vmovups %1, %0%{%2%}" : "+m"(*(Bytes<T>*)p) : "v"(v), "Yk"(switches(which)));
}
#elif defined(BURNISH_AVX2)
constexpr bool MASKED_MOVES = true;
template <class T> BURNISH_INLINE vec<T> read_some(const T* p, mask on) {
    vec<T> v;
    asm("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const Bytes<T>*)p), "x"(on));
    return v;
}
template <class T> BURNISH_INLINE void write_some(T* p, vec<T> v, mask on) {
    asm("vmaskmovps %1, %2, %0" : "+m"(*(Bytes<T>*)p) : "x"(v), "x"(on));
}

// AMD's cores run those from microcode, so a count that the compiler knows is moved in pieces of four, two and one.
using Half = Vector<uint64_t, 2>::type;
template <class Piece> BURNISH_INLINE Piece piece_at(const void* p) {
    Piece piece;
    __builtin_memcpy(&piece, p, sizeof piece);
    return piece;
}
template <class Piece> BURNISH_INLINE void put_piece(void* p, Piece piece) { __builtin_memcpy(p, &piece, sizeof piece); }
template <class T> BURNISH_INLINE Half read_half(const T* p, int count) {
    if (count >= 4) return piece_at<Half>(p);
    uint64_t odd = count > 0 && count % 2 ? piece_at<uint32_t>(p + count - 1) : 0;
    return count >= 2 ? Half{piece_at<uint64_t>(p), odd} : Half{odd, 0};
}
template <class T> BURNISH_INLINE void write_half(T* p, Half half, int count) {
    if (count >= 4) return put_piece(p, half);
    if (count >= 2) put_piece(p, half[0]);
    if (count > 0 && count % 2) put_piece(p + count - 1, uint32_t(count == 1 ? half[0] : half[1]));
}
template <class T> BURNISH_INLINE vec<T> read_some(const T* p, int count) {
    if (!__builtin_constant_p(count)) return read_some(p, first(count));
    vec<T> v;
    asm("vinsertf128 $1, %2, %t1, %0" : "=x"(v) : "x"(read_half(p, count)), "x"(read_half(p + 4, count - 4)));
    return v;
}
template <class T> BURNISH_INLINE void write_some(T* p, vec<T> v, int count) {
    if (!__builtin_constant_p(count)) return write_some(p, v, first(count));
    auto pairs = Vector<uint64_t, 4>::type(v);
    write_half(p, Half{pairs[0], pairs[1]}, count);
    write_half(p + 4, Half{pairs[2], pairs[3]}, count - 4);
}
#else
constexpr bool MASKED_MOVES = false;
template <class T, class M> vec<T> read_some(const T* p, M which);
template <class T, class M> void write_some(T* p, vec<T> v, M which);
#endif

BURNISH_INLINE floats from_half(vec<uint16_t> half) {
    floats x;
#if defined(BURNISH_AVX512) || (defined(BURNISH_AVX2) && defined(__F16C__))
    asm("vcvtph2ps %1, %0" : "=v"(x) : "x"(half));
#elif defined(__aarch64__)
    asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(half));
#else
    words bits = convert<uint32_t>(half), size = (bits & 0x7fff) << 13;
    words finite = words(floats(size) * 0x1p112f);  // the difference of the exponents' biases
    x = floats((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
    return x;
}

BURNISH_INLINE vec<uint16_t> to_half(floats x) {
    vec<uint16_t> half;
#if defined(BURNISH_AVX512) || (defined(BURNISH_AVX2) && defined(__F16C__))
    asm("vcvtps2ph $0, %1, %0" : "=x"(half) : "v"(x));
#elif defined(__aarch64__)
    asm("fcvtn %0.4h, %1.4s" : "=w"(half) : "w"(x));
#else
    floats size = at_most(magnitude(x), splat(65536.0f));
    words normal = (words(size) - (112 << 23) + 0xfff + (words(size) >> 13 & 1)) >> 13;
    words denormal = words(size + 0.5f) - words(splat(0.5f));  // the last place of 0.5 is a denormal half's
    words bits = x != x ? words{} + 0x7e00 : size < 0x1p-14f ? denormal : normal;
    half = convert<uint16_t>(bits | (words(x) >> 16 & 0x8000));
#endif
    return half;
}

}  // namespace target
}  // namespace burnish
