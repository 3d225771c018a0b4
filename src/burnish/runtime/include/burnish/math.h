// Elementary functions of float, within 2 ulp over the whole range, denormals, infinities and signed zeros included.
//
// The polynomials are minimax fits of relative error on the interval that each comment names. Their coefficients
// were rounded to float one at a time, lowest first, with the rest fitted again.
#pragma once

#include "vector.h"

namespace burnish {
namespace detail {

using target::at_least, target::at_most, target::multiply_add, target::with_sign;

constexpr float INFINITE = __builtin_inff();
constexpr float LOG2_E = 1.44269504f;
constexpr float LN2_HIGH = 0.693359375f;  // has so few bits that its product with an exponent is exact
constexpr float LN2_LOW = -2.12194440e-4f;

// Adding this rounds a float to an integer, and leaves that integer in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;
constexpr int BIAS = 127;

// c0 + c1 x + c2 x^2 + ...
template <class... C> BURNISH_INLINE floats polynomial(floats x, float c0, C... rest) {
    if constexpr (sizeof...(C) == 0) return splat(c0);
    else return multiply_add(polynomial(x, rest...), x, splat(c0));
}

BURNISH_INLINE floats power_of_two(words biased_exponent) { return floats(biased_exponent << 23); }

// x = n ln 2 + r, where |r| <= ln 2 / 2. The low bits of `exponent` hold n + offset.
struct Reduced {
    floats r;
    words exponent;
};

BURNISH_INLINE Reduced reduce_by_ln2(floats x, int offset) {
    floats sum = multiply_add(x, splat(LOG2_E), splat(ROUNDER + offset)), n = sum - (ROUNDER + offset);
    return {multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x)), words(sum)};
}

// e^r for |r| <= ln 2 / 2.
BURNISH_INLINE floats exp_near_zero(floats r) {
    return polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.041668262f, 0.008368673f, 0.0013820995f);
}

// log(x) + correction, where the correction is at most an ulp of 1.
BURNISH_INLINE floats corrected_log(floats x, floats correction) {
    // x = 2^n (1 + f), where 1 + f lies between the square roots of 1/2 and 2.
    mask denormal = x < 0x1p-126f;
    words bits = words(select(denormal, x * 0x1p23f, x));
    vec<int32_t> exponent = vec<int32_t>(bits - words(splat(0.70710678f))) >> 23;
    floats f = floats(bits - (words(exponent) << 23)) - 1.0f, n = to<float>(exponent - (denormal & 23));
    floats rest = polynomial(f, -0.5f, 0.3333333f, -0.2500082f, 0.20001237f, -0.16623397f, 0.14201708f, -0.13159932f,
                             0.12761344f, -0.07634268f);
    floats small = multiply_add(f * f, rest, multiply_add(n, splat(LN2_LOW), correction));
    floats result = multiply_add(n, splat(LN2_HIGH), f + small);
    floats special = select(x == 0, splat(-INFINITE), floats(mask(x) | (x < 0)));
    return select((x > 0) & (x < INFINITE), result, special);
}

}  // namespace detail

BURNISH_INLINE floats sqrt_(floats x) { return target::square_root(x); }
BURNISH_INLINE floats floor_(floats x) { return target::rounded<target::DOWN>(x); }
BURNISH_INLINE floats ceil_(floats x) { return target::rounded<target::UP>(x); }
BURNISH_INLINE floats trunc_(floats x) { return target::rounded<target::TO_ZERO>(x); }
BURNISH_INLINE floats round_(floats x) { return target::rounded<target::NEAREST>(x); }

BURNISH_INLINE floats exp_(floats x) {
    using namespace detail;
    // Masked scores are common, and a product that underflows is slow on some cores. So those lanes compute e^0.
    mask vanishes = x < -104.0f;
    Reduced reduced = reduce_by_ln2(at_most(floats(mask(x) & ~vanishes), splat(89.0f)), 2 * BIAS);
    // 2^n may lie outside float's range when the result does not, so it is applied in two halves.
    words half = reduced.exponent >> 1;
    floats result = exp_near_zero(reduced.r) * power_of_two(half) * power_of_two(reduced.exponent - half);
    return floats(mask(result) & ~vanishes);
}

// e^x for x <= 0, or zero where that is denormal. The polynomial is evaluated in two halves, which halves its latency.
BURNISH_INLINE floats fade_(floats x) {
    using namespace detail;
    mask vanishes = x < -87.0f;
    Reduced reduced = reduce_by_ln2(floats(mask(x) & ~vanishes), BIAS);
    floats r = reduced.r, square = r * r, scale = floats(mask(power_of_two(reduced.exponent)) & ~vanishes);
    floats even = polynomial(square, 0.49999994f, 0.041668262f, 0.0013820995f);
    floats odd = polynomial(square, 0.16666521f, 0.008368673f);
    return multiply_add(multiply_add(multiply_add(odd, r, even), square, r), scale, scale);
}

BURNISH_INLINE floats expm1_(floats x) {
    using namespace detail;
    Reduced reduced = reduce_by_ln2(at_most(at_least(x, splat(-20.0f)), splat(89.0f)), BIAS - 1);
    floats r = reduced.r, half_scale = power_of_two(reduced.exponent);  // 2^n itself could overflow
    floats rest = r * r * polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366259f, 0.0013870646f);
    floats half = multiply_add(half_scale, rest, multiply_add(half_scale, r, half_scale - 0.5f));
    return select(abs_(x) < 0x1p-25f, x, half + half);
}

BURNISH_INLINE floats log_(floats x) { return detail::corrected_log(x, floats{}); }

BURNISH_INLINE floats log1p_(floats x) {
    floats sum = 1.0f + x, lost = x - (sum - 1.0f);
    return select(abs_(x) < 0x1p-25f, x, detail::corrected_log(sum, lost / sum));
}

BURNISH_INLINE floats tanh_(floats x) {
    using namespace detail;
    floats a = at_most(abs_(x), splat(10.0f)), square = a * a;
    // Below 0.625, a series. Above it, 1 - 2 / (e^2a + 1) has no cancellation to fear.
    floats rest = polynomial(square, -0.3333328f, 0.13331406f, -0.053736515f, 0.020628167f, -0.005692296f);
    Reduced reduced = reduce_by_ln2(a + a, BIAS);
    floats far = 1.0f - 2.0f / multiply_add(exp_near_zero(reduced.r), power_of_two(reduced.exponent), splat(1.0f));
    return with_sign(select(a < 0.625f, multiply_add(a * square, rest, a), far), x);
}

BURNISH_INLINE floats erf_(floats x) {
    using namespace detail;
    floats a = at_most(abs_(x), splat(4.0f));
    // Below 0.875, a series. From there to 4, where the result rounds to 1, it is 1 - 2^y with y a polynomial.
    floats rest = polynomial(a * a, 0.12837915f, -0.37612507f, 0.112819605f, -0.026772043f, 0.005001376f, -6.03366e-4f);
    floats y = polynomial(a - 0.875f, -2.2113984f, -3.50605f, -1.1926559f, -0.06675605f, 0.014713847f, -0.001847442f);
    floats sum = y + (ROUNDER + BIAS), r = y - (sum - (ROUNDER + BIAS));
    floats power = polynomial(r, -1.0f, -0.69314724f, -0.2402224f, -0.055502824f, -0.009671657f, -0.0013413292f);
    floats far = multiply_add(power, power_of_two(words(sum)), splat(1.0f));
    return with_sign(select(a < 0.875f, multiply_add(a, rest, a), far), x);
}

// A scalar takes the vector's path, so that a value does not depend on where in a row it stands.
BURNISH_INLINE float sqrt_(float x) { return sqrt_(splat(x))[0]; }
BURNISH_INLINE float floor_(float x) { return floor_(splat(x))[0]; }
BURNISH_INLINE float ceil_(float x) { return ceil_(splat(x))[0]; }
BURNISH_INLINE float trunc_(float x) { return trunc_(splat(x))[0]; }
BURNISH_INLINE float round_(float x) { return round_(splat(x))[0]; }
BURNISH_INLINE float exp_(float x) { return exp_(splat(x))[0]; }
BURNISH_INLINE float fade_(float x) { return fade_(splat(x))[0]; }
BURNISH_INLINE float expm1_(float x) { return expm1_(splat(x))[0]; }
BURNISH_INLINE float log_(float x) { return log_(splat(x))[0]; }
BURNISH_INLINE float log1p_(float x) { return log1p_(splat(x))[0]; }
BURNISH_INLINE float tanh_(float x) { return tanh_(splat(x))[0]; }
BURNISH_INLINE float erf_(float x) { return erf_(splat(x))[0]; }

// These go to libm, lane by lane.
BURNISH_INLINE float sin_(float x) { return __builtin_sinf(x); }
BURNISH_INLINE float cos_(float x) { return __builtin_cosf(x); }
BURNISH_INLINE float pow_(float x, float y) { return __builtin_powf(x, y); }
BURNISH_INLINE float fmod_(float x, float y) { return __builtin_fmodf(x, y); }
BURNISH_INLINE floats sin_(floats x) { return generate([=](int i) { return sin_(x[i]); }); }
BURNISH_INLINE floats cos_(floats x) { return generate([=](int i) { return cos_(x[i]); }); }
BURNISH_INLINE floats pow_(floats x, floats y) { return generate([=](int i) { return pow_(x[i], y[i]); }); }
BURNISH_INLINE floats fmod_(floats x, floats y) { return generate([=](int i) { return fmod_(x[i], y[i]); }); }

}  // namespace burnish
