// S2FP8's a and b. They follow from the ordered sum of the logarithms, each rounded from float64 to float32.
//
// A polynomial gives all but the last few bits of a float64 logarithm. Where those could decide the rounding, the C
// library is asked. So the result does not depend on the instruction set, although that fuses multiply and add or not.
#pragma once
#include "groups.h"
#include "lanes.h"
#include "statistics.h"

namespace {

constexpr double S2FP8_TOP = 15, S2FP8_BOTTOM = -16, S2FP8_MOST_STRETCH = 0x1p16;
constexpr uint32_t SMALLEST_NORMAL_BITS = 0x00800000u, ROOT_HALF_BITS = 0x3f3504f3u;

// Only for estimates: whether it rounds once or twice depends on the instruction set.
#if defined(__AVX512F__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__) && defined(__FMA__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
#else
template <class Vector> INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
#endif

// The lowest coefficient comes first.
template <class Vector, class Number, int COUNT> INLINE Vector polynomial(Vector x, const Number (&coefficients)[COUNT]) {
  Vector sum = coefficients[COUNT - 1] - Vector{};
#pragma GCC unroll 8
  for (int i = COUNT - 2; i >= 0; --i) sum = multiply_add(sum, x, coefficients[i] - Vector{});
  return sum;
}

// A normal magnitude as 2^exponent times a mantissa within a factor of sqrt 2 of one. Zero gets a mantissa of one.
struct Split {
  Ints exponent;
  Floats mantissa;

  INLINE explicit Split(Words size) : exponent((Ints)(size - ROOT_HALF_BITS) >> 23), mantissa((Floats)(size - ((Words)exponent << 23))) {}
};

// log2 m = s P(s^2) with s = (m - 1) / (m + 1), to within 260 of float64's last places.
constexpr double LOG2_SERIES[] = {2.8853900817778504,  0.9617966941123434,  0.5770779426353535,
                                  0.41220922677643546, 0.31990668510932346, 0.2828868167240867};
// A float64 has 29 bits that a float32 has not. Within LOG2_DOUBT of the middle of those, the rounding is in doubt.
constexpr int64_t LOG2_DOUBT = 512, CUT_BITS = (1 << 29) - 1, TO_NEAREST = (1 << 28) + LOG2_DOUBT;

INLINE double rounded_log2(float size) { return float(__builtin_log2(size)); }

// (m - 1) / (m + 1) for each half of the lanes.
INLINE void store_ratios(Floats mantissas, double* ratios) {
  alignas(64) float lanes[LANES];
  store(lanes, mantissas - 1.0f);
  for (int at = 0; at < LANES; at += LANES / 2) {
    const Doubles excess = load_as_doubles(lanes + at);
    store(ratios + at, (Floats)(excess / (excess + 2.0)));
  }
}

// The ordered sum of logarithm(at), each rounded to float32. Tells if some rounding was in doubt.
template <class Logarithm> INLINE double sum_rounded(Logarithm logarithm, bool& in_doubt) {
  constexpr int QUARTER = SUM_SPAN / 4;
  alignas(64) double terms[QUARTER];
  Words least = ~Words{};
  auto rounded = [&](int64_t at) INLINE_LAMBDA {
    const Longs raised = (Longs)logarithm(at) + TO_NEAREST;
    least = smaller(least, (Words)(raised | ~CUT_BITS));
    return (Doubles)(raised & ~CUT_BITS);
  };
  for (int64_t at = 0; at < QUARTER; at += LANES / 2)
    store(terms + at, (Floats)((rounded(at) + rounded(at + 2 * QUARTER)) + (rounded(at + QUARTER) + rounded(at + 3 * QUARTER))));
  in_doubt = any_lane(least < uint32_t(~CUT_BITS + 2 * LOG2_DOUBT));
  return fold_exactly<QUARTER>(terms);
}

// The count, the sum of the logarithms and the largest magnitude of a span's finite values other than zero.
// Returns whether it has subnormal or non-finite values.
bool span_logarithms(const float* source, int count, double* sums, int64_t stride) {
  alignas(64) float exponents[SUM_SPAN];
  alignas(64) double logs[SUM_SPAN];
  Ints zeros = {}, most = {};
  Words least = ~Words{};
  each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
    __builtin_prefetch((const void*)(uintptr_t(source) + 4 * (SUM_SPAN + at)));
    const Words size = (Words)magnitude(load(source + at, lanes));
    const Ints zero = size == 0;
    const Split split(size);
    zeros -= zero, most = larger(most, (Ints)size), least = smaller(least, size | (Words)zero);
    store(exponents + at, to_floats(split.exponent & ~zero));
    store_ratios(split.mantissa, logs + at);
  });
  const int filled = int(ceil_div(count, LANES)) * LANES;
  memset(logs + filled, 0, 8 * (SUM_SPAN - filled));
  memset(exponents + filled, 0, 4 * (SUM_SPAN - filled));
  auto estimate = [&](int64_t at) INLINE_LAMBDA {
    const Doubles s = (Doubles)load(logs + at), logarithm = multiply_add(s, polynomial(s * s, LOG2_SERIES), load_as_doubles(exponents + at));
    store(logs + at, (Floats)logarithm);
    return logarithm;
  };
  bool in_doubt;
  sums[0] = filled - lane_sum(zeros), sums[stride] = sum_rounded(estimate, in_doubt), sums[2 * stride] = largest_lane((Floats)most);
  const bool is_unusual = any_lane(((Words)most >= EXPONENT_BITS) | (least < SMALLEST_NORMAL_BITS));
  if (!in_doubt && !is_unusual) return false;
  int used = 0;
  float largest = 0;
  for (int at = 0; at < count; ++at) {
    const float size = __builtin_fabsf(source[at]);
    int64_t bits;
    memcpy(&bits, logs + at, 8);
    if (!(size > 0 && size < INF)) {
      logs[at] = 0;
      continue;
    }
    if (size < SMALLEST_NORMAL || ((bits + TO_NEAREST) & CUT_BITS) < 2 * LOG2_DOUBT) logs[at] = rounded_log2(size);
    ++used, largest = larger(largest, size);
  }
  sums[0] = used, sums[2 * stride] = largest;
  sums[stride] = sum_rounded([&](int64_t at) INLINE_LAMBDA { return (Doubles)load(logs + at); }, in_doubt);
  return is_unusual;
}

struct S2fp8Header {
  float a, b;
  bool is_unusual;  // of the tensor, and not stored
};

// `partial` holds three doubles per span.
S2fp8Header s2fp8_header(const Work& work, const void* source, double* partial) {
  const int64_t spans = ceil_div(work.count, SUM_SPAN);
  bool is_unusual = false;
  each_tile(work, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    for (int at = 0; at < count; at += SUM_SPAN)
      if (span_logarithms(values + at, smaller(SUM_SPAN, count - at), partial + (start + at) / SUM_SPAN, spans))
        __atomic_store_n(&is_unusual, true, __ATOMIC_RELAXED);
  });
  double most = 0;
  for (int64_t span = 0; span < spans; ++span) most = larger(most, partial[2 * spans + span]);
  const double mean = ordered_sum(partial + spans, spans) / larger(ordered_sum(partial, spans), 1.0);
  // torch divides a number by a tensor by way of the reciprocal.
  const double a = 1.0 / larger(rounded_log2(float(most)) - mean, S2FP8_TOP / S2FP8_MOST_STRETCH) * S2FP8_TOP;
  return {float(a), float(-a * mean), is_unusual};
}

}  // namespace
