// Sums in one fixed order. The twin of portable/statistics.py, which describes the order.
#pragma once
#include "interface.h"
#include "parallel.h"

namespace {
using namespace qgrad;

typedef double Doubles __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));

// Adds the upper half of `terms` to the lower until one is left. Missing terms are zeros.
double fold(double* terms, int64_t count) {
  int64_t half = 1;
  while (2 * half < count) half *= 2;
  for (; count > 1; count = half, half /= 2)
    for (int64_t i = 0; i + half < count; ++i) terms[i] += terms[i + half];
  return terms[0];
}

double ordered_sum(double* terms, int64_t count) {
  for (; count > 1; count = ceil_div(count, SUM_SPAN))
    for (int64_t span = 0; span * SUM_SPAN < count; ++span)
      terms[span] = fold(terms + span * SUM_SPAN, smaller<int64_t>(SUM_SPAN, count - span * SUM_SPAN));
  return terms[0];
}

struct VectorSums {
  Doubles values, squares;
};

INLINE Doubles load_as_doubles(const float* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(source));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(source));
#else
  return Doubles{source[0], source[1]};
#endif
}

// The first folds of a span, in registers: the sum of the vectors at source + k * STRIDE.
template <int STRIDE, bool MAGNITUDES> INLINE VectorSums fold_vectors(const float* source) {
  if constexpr (STRIDE == SUM_SPAN) {
    const Doubles x = load_as_doubles(source);
    if constexpr (MAGNITUDES) return {(Doubles)((Longs)x & INT64_MAX), Doubles{}};
    else return {x, x * x};
  } else {
    const VectorSums a = fold_vectors<2 * STRIDE, MAGNITUDES>(source);
    const VectorSums b = fold_vectors<2 * STRIDE, MAGNITUDES>(source + STRIDE);
    return {a.values + b.values, MAGNITUDES ? Doubles{} : a.squares + b.squares};
  }
}

template <int COUNT> INLINE double fold_exactly(double* terms) {
  for (int i = 0; i < COUNT / 2; ++i) terms[i] += terms[i + COUNT / 2];
  if constexpr (COUNT == 2) return terms[0];
  else return fold_exactly<COUNT / 2>(terms);
}

// The count, sum and sum of squares of the finite values in one span.
template <bool MAGNITUDES> void span_moments(const float* source, int count, double* sums) {
  alignas(64) double values[SUM_SPAN], squares[SUM_SPAN];
  if (count == SUM_SPAN) {  // first on the guess that all are finite
    constexpr int COLUMNS = 32;
    for (int at = 0; at < SUM_SPAN; at += 16) __builtin_prefetch((const void*)(uintptr_t(source) + 4 * (SUM_SPAN + at)));
    for (int column = 0; column < COLUMNS; column += LANES / 2) {
      const VectorSums folded = fold_vectors<COLUMNS, MAGNITUDES>(source + column);
      memcpy(values + column, &folded.values, sizeof(Doubles));
      memcpy(squares + column, &folded.squares, sizeof(Doubles));
    }
    sums[0] = count, sums[1] = fold_exactly<COLUMNS>(values), sums[2] = MAGNITUDES ? 0.0 : fold_exactly<COLUMNS>(squares);
    if (sums[1] - sums[1] == 0) return;
  }
  int finite = 0;
  for (int i = 0; i < count; ++i) {
    const float size = __builtin_fabsf(source[i]);
    finite += size < INF;
    values[i] = size < INF ? (MAGNITUDES ? size : source[i]) : 0.0f;
    squares[i] = MAGNITUDES ? 0.0 : values[i] * values[i];
  }
  sums[0] = finite, sums[1] = fold(values, count), sums[2] = fold(squares, count);
}

// Each row's three sums, into sums[3][rows]. `partial` holds three doubles per span of each row.
void moments(const Work& work, int64_t rows, bool of_magnitudes, const float* source, double* partial, double* sums) {
  const int64_t length = work.count / rows, spans = ceil_div(length, SUM_SPAN), items = rows * spans;
  each_item(items, work.count, work.threads, [&](int64_t item) {
    const int64_t start = item % spans * SUM_SPAN;
    const int count = int(smaller<int64_t>(SUM_SPAN, length - start));
    double found[3];
    (of_magnitudes ? span_moments<true> : span_moments<false>)(source + item / spans * length + start, count, found);
    for (int i = 0; i < 3; ++i) partial[i * items + item] = found[i];
  });
  for (int64_t i = 0; i < 3 * rows; ++i) sums[i] = ordered_sum(partial + i * spans, spans);
}

// One span's sums in the order of `tally`, each `stride` after the last.
void span_tally(const float* source, const float* coded, const uint8_t* clipped, int count, double* sums, int64_t stride) {
  alignas(64) float kept[SUM_SPAN], kept_coded[SUM_SPAN];
  Ints nonzero = {}, underflowed = {};
  Floats low = splat(INF), high = splat(-INF);
  each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
    const Floats x = load(source + at, lanes), y = load(coded + at, lanes);
    const Ints finite = (magnitude(x) < INF) & ((Ints)lane_numbers() < lanes);
    nonzero -= x != 0.0f;
    underflowed -= (x != 0.0f) & (y == 0.0f);
    low = finite & (x < low) ? x : low;
    high = finite & (x > high) ? x : high;
    store(kept + at, finite ? x : Floats{});
    store(kept_coded + at, finite ? y : Floats{});
  });
  const int filled = int(ceil_div(count, LANES)) * LANES;
  memset(kept + filled, 0, 4 * (SUM_SPAN - filled));
  memset(kept_coded + filled, 0, 4 * (SUM_SPAN - filled));

  constexpr int HALF = SUM_SPAN / 2;
  alignas(64) double signal[HALF], noise[HALF];
  for (int at = 0; at < HALF; at += LANES / 2) {  // the first fold
    const Doubles x = load_as_doubles(kept + at), upper = load_as_doubles(kept + at + HALF);
    const Doubles error = x - load_as_doubles(kept_coded + at), upper_error = upper - load_as_doubles(kept_coded + at + HALF);
    const Doubles squares = x * x + upper * upper, errors = error * error + upper_error * upper_error;
    memcpy(signal + at, &squares, sizeof squares);
    memcpy(noise + at, &errors, sizeof errors);
  }
  int counts[3] = {};
  float ends[2] = {INF, -INF};
  for (int i = 0; i < count; ++i) counts[0] += clipped[i] != 0;
  for (int lane = 0; lane < LANES; ++lane) {
    counts[1] += nonzero[lane], counts[2] += underflowed[lane];
    ends[0] = smaller(ends[0], low[lane]), ends[1] = larger(ends[1], high[lane]);
  }
  const double found[TALLY_SUMS] = {double(counts[0]), double(counts[1]), double(counts[2]),
                                    fold_exactly<HALF>(signal), fold_exactly<HALF>(noise), ends[0], ends[1]};
  for (int i = 0; i < TALLY_SUMS; ++i) sums[i * stride] = found[i];
}

// The values clipped, not zero and sent to zero; then signal, noise, minimum and maximum. `partial` holds those per span.
void tally(const Work& work, const float* source, const float* coded, const uint8_t* clipped, double* partial, double* sums) {
  const int64_t spans = ceil_div(work.count, SUM_SPAN);
  each_span<SUM_SPAN>(work.count, work.threads, [&](int64_t start, int count) {
    span_tally(source + start, coded + start, clipped + start, count, partial + start / SUM_SPAN, spans);
  });
  for (int i = 0; i < 5; ++i) sums[i] = ordered_sum(partial + i * spans, spans);
  sums[5] = INF, sums[6] = -INF;
  for (int64_t span = 0; span < spans; ++span) {
    sums[5] = smaller(sums[5], partial[5 * spans + span] + 0.0);  // no negative zero
    sums[6] = larger(sums[6], partial[6 * spans + span] + 0.0);
  }
}

}  // namespace
