// Which values share a scale, and the largest finite value of each such group.
#pragma once
#include "tiles.h"

namespace {
using namespace qgrad;

// Calls body(offset, length, group) for the runs that make up `count` values from `start` on. With inner == 1
// a run lies in one group; otherwise its values lie in consecutive ones.
template <class Body> INLINE void each_run(const Groups groups, int64_t start, int count, Body body) {
  const int64_t row = start / groups.inner, blocks = ceil_div(groups.length, groups.block);
  int64_t column = start % groups.inner, along = row % groups.length, in_block = along % groups.block;
  int64_t first = (row / groups.length * blocks + along / groups.block) * groups.inner % groups.count;
  for (int at = 0; at < count;) {
    const int64_t block_left = smaller(groups.block - in_block, groups.length - along);
    const int length = int(smaller<int64_t>(count - at, groups.inner == 1 ? block_left : groups.inner - column));
    body(at, length, first + column);
    const int64_t rows = groups.inner == 1 ? length : 1;
    at += length, along += rows, in_block += rows, column = 0;
    if (rows == block_left) {
      in_block = 0;
      if (along == groups.length) along = 0;
      if ((first += groups.inner) == groups.count) first = 0;
    }
  }
}

// log2 of the block length if the tensor is just a row of equal blocks of whole vectors, several to a tile.
INLINE int even_block_shift(const Groups& groups) {
  const int64_t block = groups.block;
  const bool even = groups.inner == 1 && block >= LANES && block <= TILE && (block & (block - 1)) == 0 &&
                    (groups.outer == 1 || groups.length % block == 0) &&
                    groups.count == groups.outer * ceil_div(groups.length, block);
  return even ? __builtin_ctzll(block) : 0;
}

enum Side { EITHER, POSITIVE, NEGATIVE };

// NaN is always passed over. Infinities are rare, so callers first try without looking out for them.
template <Side SIDE, bool FINITE_ONLY = true> INLINE Floats raised(Floats most, Floats x) {
  const Floats size = SIDE == EITHER ? magnitude(x) : SIDE == POSITIVE ? x : -x;
  return !FINITE_ONLY ? at_least(most, size) : size < INF ? at_least(most, size) : most;
}

template <Side SIDE, bool FINITE_ONLY = false> INLINE Floats lane_maxima(const float* source, int count) {
  Floats most[4] = {};
  int at = 0;
  for (; at + 4 * LANES <= count; at += 4 * LANES)
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) most[i] = raised<SIDE, FINITE_ONLY>(most[i], load(source + at + i * LANES));
  if (at) most[0] = at_least(at_least(most[0], most[1]), at_least(most[2], most[3]));
  each_vector(count - at, [&](int64_t more, int lanes) INLINE_LAMBDA {
    most[0] = raised<SIDE>(most[0], load(source + at + more, lanes));
  });
  if constexpr (!FINITE_ONLY)
    if (any_equal(most[0], INF)) return lane_maxima<SIDE, true>(source, count);
  return most[0];
}

// The larger of each two neighbouring lanes of a, followed by those of b.
INLINE Floats pair_maxima(Floats a, Floats b) {
#if defined(__AVX512F__)
  const Words even = lane_numbers() * 2;
  return at_least(_mm512_permutex2var_ps(a, (__m512i)even, b), _mm512_permutex2var_ps(a, (__m512i)(even + 1), b));
#elif defined(__AVX2__)
  const Floats most = at_least(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
  return (Floats)_mm256_permute4x64_pd((__m256d)most, 0xd8);
#else
  return at_least(Floats{a[0], a[2], b[0], b[2]}, Floats{a[1], a[3], b[1], b[3]});
#endif
}

INLINE float largest_lane(Floats x) {
  for (int lanes = LANES; lanes > 1; lanes /= 2) x = pair_maxima(x, x);
  return x[0];
}

// With COUNT == LANES, lane i is the maximum of vector(i). Folding many vectors together shares the shuffles.
template <int COUNT, class Vector> INLINE Floats fold_maxima(Vector vector, int first = 0) {
  if constexpr (COUNT == 1) return vector(first);
  else return pair_maxima(fold_maxima<COUNT / 2>(vector, first), fold_maxima<COUNT / 2>(vector, first + COUNT / 2));
}

// The maxima of a tile's blocks of 2^shift values.
template <Side SIDE> void measure_blocks(const float* source, int count, int shift, float* maxima) {
  const int block = 1 << shift;
  for (; count >= LANES * block; count -= LANES * block, source += LANES * block, maxima += LANES) {
    Floats most[LANES] = {};
    for (int at = 0; at < block; at += LANES)
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) most[i] = raised<SIDE, false>(most[i], load(source + i * block + at));
    const Floats folded = fold_maxima<LANES>([&](int i) INLINE_LAMBDA { return most[i]; });
    if (any_equal(folded, INF)) break;
    store(maxima, folded);
  }
  for (; count > 0; count -= block, source += block) *maxima++ = largest_lane(lane_maxima<SIDE>(source, smaller(block, count)));
}

// Non-negative floats are ordered as their bits are, and a maximum does not depend on which thread comes first.
INLINE void raise_shared(float* maximum, float value) {
  typedef int32_t __attribute__((may_alias)) Bits;
  int32_t bits, seen = __atomic_load_n((Bits*)maximum, __ATOMIC_RELAXED);
  memcpy(&bits, &value, 4);
  while (bits > seen && !__atomic_compare_exchange_n((Bits*)maximum, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

// For groups that lie side by side, in a tensor that is not plain: each thread owns whole blocks of rows.
template <Side SIDE> void measure_across(const Job& job, const void* source, float* maxima) {
  const Groups groups = job.groups;
  const int64_t blocks = ceil_div(groups.length, groups.block);
  auto start_of = [=](int64_t block) { return (block / blocks * groups.length + block % blocks * groups.block) * groups.inner; };
  each_share(job, groups.outer * blocks, [&](int64_t first, int64_t end) {
    walk_tiles(job.layout, start_of(first), start_of(end), source, nullptr, [&](int64_t start, int count, const float* values, float*) {
      each_run(groups, start, count, [=](int offset, int length, int64_t group) INLINE_LAMBDA {
        each_vector(length, [=](int64_t at, int lanes) INLINE_LAMBDA {
          // Whole vectors are quicker to read back, and the zeros in their other lanes raise nothing.
          const int room = group + at + LANES <= end * groups.inner ? LANES : lanes;
          store(maxima + group + at, raised<SIDE>(load(maxima + group + at, room), load(values + offset + at, lanes)), room);
        });
      });
    });
  });
}

// The maxima of all groups, none below zero.
template <Side SIDE> void measure(const Job& job, const void* tensor, float* maxima) {
  const Groups groups = job.groups;
  if (const int shift = even_block_shift(groups)) {
    return each_tile(job, tensor, nullptr, [&](int64_t start, int count, const float* values, float*) {
      measure_blocks<SIDE>(values, count, shift, maxima + (start >> shift));
    });
  }
  memset(maxima, 0, 4 * groups.count);
  if (groups.count == 1) {
    Work work = job;
    work.layout.rows = 0;  // any order will do
    return each_tile(work, tensor, nullptr, [&](int64_t, int count, const float* values, float*) {
      raise_shared(maxima, largest_lane(lane_maxima<SIDE>(values, count)));
    });
  }
  if (groups.inner == 1) {
    return each_tile(job, tensor, nullptr, [&](int64_t start, int count, const float* values, float*) {
      each_run(groups, start, count, [&](int at, int length, int64_t group) INLINE_LAMBDA {
        raise_shared(maxima + group, largest_lane(lane_maxima<SIDE>(values + at, length)));
      });
    });
  }
  if (!is_plain(job.layout)) return measure_across<SIDE>(job, tensor, maxima);
  const float* source = (const float*)tensor;
  // Each item owns a strip of one block's columns.
  const int64_t blocks = ceil_div(groups.length, groups.block), strips = ceil_div(groups.inner, TILE);
  each_item(groups.outer * blocks * strips, job.count, job.threads, [&](int64_t item) {
    const int64_t block = item / strips, column = item % strips * TILE, first_row = block % blocks * groups.block;
    const int64_t width = smaller<int64_t>(TILE, groups.inner - column);
    const float* row = source + (block / blocks * groups.length + first_row) * groups.inner + column;
    alignas(64) float most[TILE];
    memset(most, 0, 4 * LANES * ceil_div(width, LANES));
    for (int64_t rows = smaller(groups.block, groups.length - first_row); rows--; row += groups.inner)
      each_vector(width, [&](int64_t at, int lanes) INLINE_LAMBDA {
        store(most + at, raised<SIDE>(load(most + at), load(row + at, lanes)));
      });
    memcpy(maxima + block * groups.inner + column, most, 4 * width);
  });
}

}  // namespace
