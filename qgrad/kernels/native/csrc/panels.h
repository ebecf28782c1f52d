// Shows groups of any shape side by side, one in each lane, so that sums over them need no shuffles.
#pragma once
#include "tiles.h"

namespace {
using namespace qgrad;

constexpr int LEAST_ROWS = 16;

// rows[i][lane] = source[lane * stride + i], for a square of them.
INLINE void load_turned(const float* source, int64_t stride, Floats* rows) {
#if defined(__AVX512F__)
  // The loads put each quarter of a vector in its place, so that no shuffle need cross one.
#pragma GCC unroll 4
  for (int at = 0; at < 16; at += 4) {
    __m512 fours[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      fours[i] = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(source + i * stride + at));
#pragma GCC unroll 3
      for (int quarter = 1; quarter < 4; ++quarter)
        fours[i] = _mm512_mask_broadcast_f32x4(fours[i], 0xf << 4 * quarter, _mm_loadu_ps(source + (i + 4 * quarter) * stride + at));
    }
    const __m512 a = _mm512_maskz_unpacklo_ps(0xffff, fours[0], fours[1]), b = _mm512_maskz_unpacklo_ps(0xffff, fours[2], fours[3]);
    const __m512 c = _mm512_maskz_unpackhi_ps(0xffff, fours[0], fours[1]), d = _mm512_maskz_unpackhi_ps(0xffff, fours[2], fours[3]);
    rows[at] = _mm512_shuffle_ps(a, b, 0x44), rows[at + 1] = _mm512_shuffle_ps(a, b, 0xee);
    rows[at + 2] = _mm512_shuffle_ps(c, d, 0x44), rows[at + 3] = _mm512_shuffle_ps(c, d, 0xee);
  }
#elif defined(__AVX2__)
#pragma GCC unroll 2
  for (int half = 0; half < 8; half += 4) {
    __m256 pairs[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const float* lower = source + i * stride + half;
      pairs[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(lower)), _mm_loadu_ps(lower + 4 * stride), 1);
    }
    const __m256 a = _mm256_unpacklo_ps(pairs[0], pairs[1]), b = _mm256_unpacklo_ps(pairs[2], pairs[3]);
    const __m256 c = _mm256_unpackhi_ps(pairs[0], pairs[1]), d = _mm256_unpackhi_ps(pairs[2], pairs[3]);
    rows[half] = _mm256_shuffle_ps(a, b, 0x44), rows[half + 1] = _mm256_shuffle_ps(a, b, 0xee);
    rows[half + 2] = _mm256_shuffle_ps(c, d, 0x44), rows[half + 3] = _mm256_shuffle_ps(c, d, 0xee);
  }
#else
  for (int lane = 0; lane < LANES; lane += 4)
    for (int i = 0; i < LANES; i += 4) transpose_square(source + lane * stride + i, stride, (float*)(rows + i) + lane, LANES);
#endif
}

// An item is one span of one group, numbered group * spans + span. A panel has a lane for each of some consecutive
// items, and a row for each place in a span. NaN fills what is left.
class Panels {
 public:
  const int64_t length, spans, items;
  const int rows;  // a power of two

  Panels(const Job& job, const void* source)
      : length(group_length(job.groups)),
        spans(ceil_div(length, SUM_SPAN)),
        items(job.groups.count * spans),
        rows(length <= LEAST_ROWS ? LEAST_ROWS : 2 << (63 - __builtin_clzll(smaller<int64_t>(length, SUM_SPAN) - 1))),
        groups_(job.groups),
        blocks_(ceil_div(groups_.length, groups_.block)),
        dtype_(job.layout.dtype),
        source_(source),
        are_in_a_row_(dtype_ == FLOAT32 && groups_.inner == 1 && length == groups_.block && groups_.length % length == 0 &&
                      length % (spans > 1 ? SUM_SPAN : LANES) == 0) {}

  // Each row passes through `prepare`.
  template <class Prepare> INLINE void gather(int64_t first, int lanes, Floats* panel, Prepare prepare) const {
    int filled = 0;
    if (are_in_a_row_ && lanes == LANES) {
      filled = int(smaller<int64_t>(length, SUM_SPAN));
      auto turn = [=](int64_t stride) INLINE_LAMBDA {
        const float* values = (const float*)source_ + first * stride;
        for (int64_t row = 0; row < stride; row += LANES) {
          for (int at = 0; at < LANES * LANES; at += 16) __builtin_prefetch((const void*)(uintptr_t(values) + 4 * (TILE + row * LANES + at)));
          Floats turned[LANES];
          load_turned(values + row, stride, turned);
#pragma GCC unroll 16
          for (int i = 0; i < LANES; ++i) panel[row + i] = prepare(turned[i]);
        }
      };
      if (filled == LEAST_ROWS) turn(LEAST_ROWS);  // NVFP4's blocks: as a constant, it spares working out each address
      else turn(filled);
    } else if (dtype_ == FLOAT32 && spans == 1 && lanes == LANES && first % groups_.inner + LANES <= groups_.inner) {
      const Run run = run_of(first);
      const float* values = (const float*)source_ + run.start;
      for (; filled < run.count; ++filled, values += groups_.inner) panel[filled] = prepare(load(values));
    } else {
      gather_each(first, lanes, panel);
      for (; filled < rows; ++filled) panel[filled] = prepare(panel[filled]);
    }
    for (; filled < rows; ++filled) panel[filled] = prepare(splat(NOT_A_NUMBER));
  }

 private:
  struct Run {
    int64_t start, count;  // its values lie `inner` apart
  };

  // Blocks are numbered as groups are, and on through a channel's repeats.
  INLINE Run run_of(int64_t block) const {
    const int64_t line = block / groups_.inner, along = line % blocks_ * groups_.block;
    return {(line / blocks_ * groups_.length + along) * groups_.inner + block % groups_.inner, smaller(groups_.block, groups_.length - along)};
  }

  __attribute__((noinline)) void gather_each(int64_t first, int lanes, Floats* panel) const {
    for (int row = 0; row < rows; ++row) panel[row] = splat(NOT_A_NUMBER);
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t group = (first + lane) / spans, begin = (first + lane) % spans * SUM_SPAN, end = smaller(begin + SUM_SPAN, length);
      for (int64_t at = begin; at < end;) {
        const Run run = run_of(at / groups_.block * groups_.count + group);
        const int64_t skipped = at % groups_.block;
        const int count = int(smaller(run.count - skipped, end - at));
        if (count <= 0) break;
        alignas(64) float values[SUM_SPAN];
        read(run.start + skipped * groups_.inner, count, values);
        for (int i = 0; i < count; ++i) panel[at - begin + i][lane] = values[i];
        at += count;
      }
    }
  }

  void read(int64_t start, int count, float* values) const {
    const int64_t step = groups_.inner;
    if (step == 1) return widen(value_at(source_, dtype_, start), dtype_, count, values);
    if (dtype_ == FLOAT32) {
      for (int i = 0; i < count; ++i) values[i] = ((const float*)source_)[start + i * step];
      return;
    }
    uint16_t halves[SUM_SPAN];
    for (int i = 0; i < count; ++i) halves[i] = ((const uint16_t*)source_)[start + i * step];
    widen(halves, dtype_, count, values);
  }

  const Groups groups_;
  const int64_t blocks_;
  const Dtype dtype_;
  const void* const source_;
  const bool are_in_a_row_;  // each item follows the last in memory
};

template <int STRIDE, class Term> INLINE auto fold_rows(Term term, int row, int unit) {
  if constexpr (STRIDE == LEAST_ROWS) return term(row);
  else return fold_rows<2 * STRIDE>(term, row, unit) + fold_rows<2 * STRIDE>(term, row + STRIDE * unit, unit);
}

// The sum of term(row), upper half onto lower. The first four folds are in registers.
template <class Term> INLINE auto sum_rows(int rows, Term term) {
  if (rows == LEAST_ROWS) return fold_rows<1>(term, 0, 1);
  decltype(term(0)) sums[SUM_SPAN / LEAST_ROWS];
  int count = rows / LEAST_ROWS;
  for (int row = 0; row < count; ++row) sums[row] = fold_rows<1>(term, row, count);
  while (count /= 2)
    for (int row = 0; row < count; ++row) sums[row] = sums[row] + sums[row + count];
  return sums[0];
}

}  // namespace
