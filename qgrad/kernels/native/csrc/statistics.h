// Sums in one fixed order. The twin of portable/statistics.py, which describes the order.
#pragma once
#include "tiles.h"

namespace {
using namespace qgrad;

typedef double Doubles __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));

// Adds the upper half of `terms` to the lower until one is left. Missing terms are zeros.
template <class T> T fold(T* terms, int64_t count) {
  int64_t half = 1;
  while (2 * half < count) half *= 2;
  for (; count > 1; count = half, half /= 2)
    for (int64_t i = 0; i + half < count; ++i) terms[i] += terms[i + half];
  return terms[0];
}

template <class T> T ordered_sum(T* terms, int64_t count) {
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
// Only a single row may be transposed.
void moments(const Work& work, int64_t rows, bool of_magnitudes, const void* source, double* partial, double* sums) {
  const int64_t length = work.count / rows, spans = ceil_div(length, SUM_SPAN), items = rows * spans;
  auto add_span = [&](int64_t item, const float* values, int count) {
    double found[3];
    (of_magnitudes ? span_moments<true> : span_moments<false>)(values, count, found);
    for (int i = 0; i < 3; ++i) partial[i * items + item] = found[i];
  };
  if (rows == 1) {
    each_tile(work, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
      for (int at = 0; at < count; at += SUM_SPAN) add_span((start + at) / SUM_SPAN, values + at, smaller(SUM_SPAN, count - at));
    });
  } else {
    each_item(items, work.count, work.threads, [&](int64_t item) {
      alignas(64) float span[SUM_SPAN];
      const Dtype dtype = work.layout.dtype;
      const int64_t start = item % spans * SUM_SPAN;
      const int count = int(smaller<int64_t>(SUM_SPAN, length - start));
      add_span(item, as_floats(value_at(source, dtype, item / spans * length + start), dtype, count, span), count);
    });
  }
  for (int64_t i = 0; i < 3 * rows; ++i) sums[i] = ordered_sum(partial + i * spans, spans);
}

}  // namespace
