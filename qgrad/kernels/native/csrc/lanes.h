// Moves the chosen lanes of a vector together, and apart again. A lane is chosen by its sign bit.
#pragma once
#include "simd.h"

namespace {

INLINE uint32_t chosen_lanes(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)mask);
#elif defined(__SSE2__)
  return _mm_movemask_ps((Floats)mask);
#else
  uint32_t chosen = 0;
  for (int lane = 0; lane < LANES; ++lane) chosen |= uint32_t(mask[lane] < 0) << lane;
  return chosen;
#endif
}

INLINE int lane_sum(Ints x) {
  int sum = 0;
  for (int lane = 0; lane < LANES; ++lane) sum += x[lane];
  return sum;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each choice of lanes, a byte a lane: where it comes from.
struct Shuffles {
  uint64_t together[256] = {}, apart[256] = {};

  constexpr Shuffles() {
    for (int chosen = 0; chosen < 256; ++chosen)
      for (uint64_t lane = 0, rank = 0; lane < 8; ++lane)
        if (chosen >> lane & 1) together[chosen] |= lane << 8 * rank, apart[chosen] |= rank++ << 8 * lane;
  }
};
constexpr Shuffles SHUFFLES;

INLINE Floats shuffled(Floats x, const uint64_t& order) {
  return _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&order)));
}
#endif

// Appends the chosen lanes at `end`, and moves that on. A whole vector may be written.
INLINE void append_chosen(Floats x, Ints mask, float*& end) {
#if defined(__AVX2__)
  const uint32_t chosen = chosen_lanes(mask);
#if defined(__AVX512F__)
  store(end, _mm512_maskz_compress_ps(chosen, x));
#else
  store(end, shuffled(x, SHUFFLES.together[chosen]));
#endif
  end += __builtin_popcount(chosen);
#else
  for (int lane = 0; lane < LANES; ++lane) *end = x[lane], end += mask[lane] < 0;
#endif
}

// The reverse: the next values at `next` in the chosen lanes, and anything in the others. A whole vector may be read.
INLINE Floats take_chosen(Ints mask, const float*& next) {
#if defined(__AVX2__)
  const uint32_t chosen = chosen_lanes(mask);
  const Floats x = load(next);
  next += __builtin_popcount(chosen);
#if defined(__AVX512F__)
  return _mm512_maskz_expand_ps(chosen, x);
#else
  return shuffled(x, SHUFFLES.apart[chosen]);
#endif
#else
  Floats x = {};
  for (int lane = 0; lane < LANES; ++lane) x[lane] = *next, next += mask[lane] < 0;
  return x;
#endif
}

}  // namespace
