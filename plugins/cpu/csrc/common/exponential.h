// exp, sigmoid and tanh of a vector, each within about two units of fp32's last place.
#pragma once

#include "common/vector.h"

// e^x = power * (1 + rest), for x below 88. What would be subnormal is 0, and NaN stays NaN.
struct Exponential {
  Vec power, rest;

  INLINE explicit Exponential(Vec x) {
    constexpr float TO_INTEGER = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the lowest bits
    x = larger(splat(-88), x);                     // which makes that exponent 0
    Vec shifted = x * 1.44269504f + TO_INTEGER, twos = shifted - TO_INTEGER;
    Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // log 2 in two parts, the first with an exact product
    Vec series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    power = Vec(Bits(shifted) << 23);
    rest = series * (r * r) + r;
  }
};

INLINE Vec exp(Vec x) {
  Exponential e(x);
  return e.power * (1 + e.rest);
}

INLINE Vec minus_abs(Vec x) { return Vec(Bits(x) | 0x80000000); }

// sigmoid(x), and 1 - sigmoid(x) without its cancellation.
struct Sigmoid {
  Vec value, complement;

  INLINE explicit Sigmoid(Vec x) {
    Vec e = exp(minus_abs(x)), high = 1 / (1 + e), low = e * high;
    value = x < 0 ? low : high;
    complement = x < 0 ? high : low;
  }
};

INLINE Vec tanh(Vec x) {
  Exponential e(2 * minus_abs(x));
  Vec expm1 = e.power * e.rest + (e.power - 1), below_zero = expm1 / (2 + expm1);
  return x < 0 ? below_zero : -below_zero;
}
