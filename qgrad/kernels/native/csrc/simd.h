// Vectors as wide as the instruction set that this file is being compiled for.
//
// The kernels use nothing from the C++ library: the linker would merge its inline functions across the
// variants, and could hand an AVX-512 copy to a processor without it.
#pragma once
#include <stdint.h>
#include <string.h>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

constexpr float INF = __builtin_inff();
constexpr float NOT_A_NUMBER = __builtin_nanf("");
constexpr float SMALLEST_NORMAL = 0x1p-126f, LARGEST_FLOAT = 0x1.fffffep127f;
constexpr uint32_t SIGN_BIT = 0x80000000u, EXPONENT_BITS = 0x7f800000u, MANTISSA_BITS = 0x007fffffu;

template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE float power_of_two(int exponent) { return __builtin_ldexpf(1.0f, exponent); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & ~SIGN_BIT); }
INLINE Floats with_sign_of(Floats size, Floats x) { return (Floats)((Words)size | ((Words)x & SIGN_BIT)); }

INLINE Words lane_numbers() {
  Words numbers;
  for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}

// at_most and at_least let a NaN in x through.
#if defined(__AVX512F__)
INLINE Floats at_most(Floats x, Floats bound) { return _mm512_maskz_min_ps(0xffff, bound, x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm512_maskz_max_ps(0xffff, bound, x); }
INLINE Floats round_even(Floats x) { return _mm512_maskz_roundscale_ps(0xffff, x, 8); }
INLINE Floats round_down(Floats x) { return _mm512_maskz_roundscale_ps(0xffff, x, 9); }
#elif defined(__AVX2__)
INLINE Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
INLINE Floats round_even(Floats x) { return _mm256_round_ps(x, 8); }
INLINE Floats round_down(Floats x) { return _mm256_round_ps(x, 9); }
#else
INLINE Floats at_most(Floats x, Floats bound) { return bound < x ? bound : x; }
INLINE Floats at_least(Floats x, Floats bound) { return bound > x ? bound : x; }
INLINE Floats round_even(Floats x) {
  const Floats size = magnitude(x);  // from 2^23 on every float is whole, so the sum rounds for us
  return size < 0x1p23f ? with_sign_of((size + 0x1p23f) - 0x1p23f, x) : x;
}
INLINE Floats round_down(Floats x) {
  const Floats nearest = round_even(x);
  return nearest > x ? nearest - 1.0f : nearest;
}
#endif

INLINE Floats clamp(Floats x, Floats low, Floats high) { return at_most(at_least(x, low), high); }

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

INLINE bool any_lane(Ints mask) {
  int32_t all = 0;
  for (int lane = 0; lane < LANES; ++lane) all |= mask[lane];
  return all != 0;
}

// A quicker any_lane(x == value), for use within loops.
INLINE bool any_equal(Floats x, float value) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, splat(value), _CMP_EQ_OQ) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(x == value)) != 0;
#else
  return any_lane(x == value);
#endif
}

// Loads and stores of the first `count` lanes touch no memory past them. Other lanes load as zero.
INLINE Floats load(const void* source, int count = LANES) {
  Floats x = {};
  if (count == LANES) {
    memcpy(&x, source, sizeof x);
    return x;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps((const float*)source, (__m256i)((Ints)lane_numbers() < count));
#else
  memcpy(&x, source, 4 * count);
  return x;
#endif
}

INLINE void store(void* target, Floats x, int count = LANES) {
  if (count == LANES) {
    memcpy(target, &x, sizeof x);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, x);
#elif defined(__AVX2__)
  _mm256_maskstore_ps((float*)target, (__m256i)((Ints)lane_numbers() < count), x);
#else
  memcpy(target, &x, 4 * count);
#endif
}

// Calls body(offset, lanes) over [0, count): whole vectors, then one partial one.
template <class Body> INLINE void each_vector(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) body(at, LANES);
  if (at < count) body(at, int(count - at));
}

// target[at] = function(source[at], at), a vector at a time and in order. The two may be the same array.
template <class Function> INLINE void transform_at(const void* source, void* target, int64_t count, Function function) {
  const float* from = (const float*)source;
  float* to = (float*)target;
  int64_t at = 0;
  // Four vectors at once give the processor independent chains to overlap.
  for (; at + 4 * LANES <= count; at += 4 * LANES) {
    Floats results[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) results[i] = (Floats)function(load(from + at + i * LANES), at + i * LANES);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) store(to + at + i * LANES, results[i]);
  }
#pragma GCC unroll 1
  for (; at < count; at += LANES) {
    const int lanes = int(smaller<int64_t>(LANES, count - at));
    store(to + at, (Floats)function(load(from + at, lanes), at), lanes);
  }
}

template <class Function> INLINE void transform(const void* source, void* target, int64_t count, Function function) {
  transform_at(source, target, count, [&](Floats x, int64_t) INLINE_LAMBDA { return function(x); });
}

}  // namespace
