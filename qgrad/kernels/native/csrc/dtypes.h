// Loads and stores of 16-bit floats. The kernels compute in float32.
#pragma once
#include "interface.h"
#include "simd.h"

namespace {
using namespace qgrad;

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Words to_words(Halves halves) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Every word must fit.
INLINE Halves to_halves(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words), _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

INLINE Floats from_bfloat16(Halves halves) { return (Floats)(to_words(halves) << 16); }

INLINE Halves to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return to_halves((x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : bits | 0x00400000u) >> 16);
}

#if defined(__AVX512F__)
INLINE Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, 0); }
#elif defined(__AVX2__) && defined(__F16C__)
INLINE Floats from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, 0); }
#else
// Read as a normal number, a subnormal code is 2^-15 plus half of its value.
INLINE Floats from_float16(Halves halves) {
  const Words code = to_words(halves), bits = (code & 0x7fffu) << 13;
  const Floats normal = (Floats)(bits + (112u << 23));
  const Floats finite = normal < 0x1p-14f ? (normal - 0x1p-15f) * 2.0f : normal;
  const Words special = bits | EXPONENT_BITS | ((Words)(normal > 0x1p16f) & 0x00400000u);  // a NaN comes out quiet
  return with_sign_of(normal < 0x1p16f ? finite : (Floats)special, (Floats)(code << 16));
}

// Floats from 0.5 on lie 2^-24 apart, so the sum rounds to a subnormal code.
INLINE Halves to_float16(Floats x) {
  const Floats size = at_most(magnitude(x), splat(0x1p16f));
  const Words bits = (Words)size, normal = ((bits + 0xfffu + (bits >> 13 & 1u)) >> 13) - (112u << 10);
  const Words code = size < 0x1p-14f ? (Words)(size + 0.5f) & 0x7ffu : normal;
  return to_halves((x == x ? code : (bits >> 13 & 0x1ffu) | 0x7e00u) | ((Words)x >> 16 & 0x8000u));
}
#endif

INLINE Halves load_halves(const uint16_t* source, int count) {
  Halves halves = {};
  memcpy(&halves, source, 2 * count);
  return halves;
}

INLINE void store_halves(uint16_t* target, Halves halves, int count) { memcpy(target, &halves, 2 * count); }

// The two arrays must not overlap, here and in `narrow`.
inline void widen(const void* source, Dtype dtype, int count, float* target) {
  auto each = [=](auto convert) INLINE_LAMBDA {
    each_vector(count, [=](int64_t at, int lanes) INLINE_LAMBDA {
      store(target + at, convert(load_halves((const uint16_t*)source + at, lanes)), lanes);
    });
  };
  if (dtype == FLOAT32) memcpy(target, source, 4 * int64_t(count));
  else if (dtype == FLOAT16) each([](Halves halves) INLINE_LAMBDA { return from_float16(halves); });
  else each([](Halves halves) INLINE_LAMBDA { return from_bfloat16(halves); });
}

// Rounds to nearest even, as torch's casts do. NaN stays NaN.
inline void narrow(const float* source, int count, Dtype dtype, void* target) {
  auto each = [=](auto convert) INLINE_LAMBDA {
    each_vector(count, [=](int64_t at, int lanes) INLINE_LAMBDA {
      store_halves((uint16_t*)target + at, convert(load(source + at, lanes)), lanes);
    });
  };
  if (dtype == FLOAT32) memcpy(target, source, 4 * int64_t(count));
  else if (dtype == FLOAT16) each([](Floats x) INLINE_LAMBDA { return to_float16(x); });
  else each([](Floats x) INLINE_LAMBDA { return to_bfloat16(x); });
}

}  // namespace
