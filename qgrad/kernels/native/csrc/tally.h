// The Meter's statistics: `tally` of portable/statistics.py, and the shortcuts of kernels/shortcuts.py that lead to it.
// No layout here is transposed, since the sums go in the order of memory.
#pragma once
#include "lanes.h"
#include "pipeline.h"
#include "statistics.h"

namespace {

struct Energies {
  Doubles signal, noise;
};

// The first folds of a span, in registers, as in `fold_vectors`.
template <int STRIDE> INLINE Energies fold_energies(const float* source, const float* coded) {
  if constexpr (STRIDE == SUM_SPAN) {
    const Doubles x = load_as_doubles(source), error = x - load_as_doubles(coded);
    return {x * x, error * error};
  } else {
    const Energies a = fold_energies<2 * STRIDE>(source, coded), b = fold_energies<2 * STRIDE>(source + STRIDE, coded + STRIDE);
    return {a.signal + b.signal, a.noise + b.noise};
  }
}

// Signal and noise of a whole span.
void span_energies(const float* source, const float* coded, double* sums) {
  constexpr int COLUMNS = 128;
  alignas(64) double signal[COLUMNS], noise[COLUMNS];
  for (int column = 0; column < COLUMNS; column += LANES / 2) {
    const Energies folded = fold_energies<COLUMNS>(source + column, coded + column);
    store(signal + column, (Floats)folded.signal);
    store(noise + column, (Floats)folded.noise);
  }
  sums[0] = fold_exactly<COLUMNS>(signal), sums[1] = fold_exactly<COLUMNS>(noise);
}

// Gathers the sums span by span, in `partial`, and then adds those up.
class Tally {
 public:
  Tally(const Work& work, double* partial) : spans_(ceil_div(work.count, SUM_SPAN)), partial_(partial) {}

  void add_tile(int64_t start, int count, const float* source, const float* coded, int clipped) const {
    for (int at = 0; at < count; at += SUM_SPAN) {
      double found[TALLY_SUMS] = {double(at ? 0 : clipped)};
      add_span(source + at, coded + at, smaller(SUM_SPAN, count - at), found);
      for (int i = 0; i < TALLY_SUMS; ++i) partial_[i * spans_ + (start + at) / SUM_SPAN] = found[i];
    }
  }

  // The values clipped, not zero and sent to zero; then signal, noise, minimum and maximum.
  void finish(double* sums) const {
    for (int i = 0; i < 5; ++i) sums[i] = ordered_sum(partial_ + i * spans_, spans_);
    sums[5] = INF, sums[6] = -INF;
    for (int64_t span = 0; span < spans_; ++span) {
      sums[5] = smaller(sums[5], partial_[5 * spans_ + span] + 0.0);  // no negative zero
      sums[6] = larger(sums[6], partial_[6 * spans_ + span] + 0.0);
    }
  }

 private:
  static void add_span(const float* source, const float* coded, int count, double* found) {
    Ints nonzero = {}, underflowed = {};
    Floats low = splat(INF), high = splat(-INF);
    auto count_zeros = [&](Floats x, Floats y) INLINE_LAMBDA { nonzero -= x != 0.0f, underflowed -= (x != 0.0f) & (y == 0.0f); };
    if (count == SUM_SPAN) {  // first on the guess that all are finite
      for (int at = 0; at < SUM_SPAN; at += 2 * LANES) {
        __builtin_prefetch((const void*)(uintptr_t(source) + 4 * (SUM_SPAN + at)));
        __builtin_prefetch((const void*)(uintptr_t(coded) + 4 * (SUM_SPAN + at)));
        const Floats x = load(source + at), next = load(source + at + LANES);
        count_zeros(x, load(coded + at)), count_zeros(next, load(coded + at + LANES));
        low = at_most(low, at_most(x, next)), high = at_least(high, at_least(x, next));
      }
      span_energies(source, coded, found + 3);
    }
    if (count < SUM_SPAN || !(found[3] < INF)) {
      alignas(64) float kept[SUM_SPAN], kept_coded[SUM_SPAN];
      nonzero = underflowed = Ints{}, low = splat(INF), high = splat(-INF);
      each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
        const Floats x = load(source + at, lanes), y = load(coded + at, lanes);
        const Ints finite = (magnitude(x) < INF) & ((Ints)lane_numbers() < lanes);
        count_zeros(x, y);
        low = finite & (x < low) ? x : low;
        high = finite & (x > high) ? x : high;
        store(kept + at, finite ? x : Floats{});
        store(kept_coded + at, finite ? y : Floats{});
      });
      const int filled = int(ceil_div(count, LANES)) * LANES;
      memset(kept + filled, 0, 4 * (SUM_SPAN - filled));
      memset(kept_coded + filled, 0, 4 * (SUM_SPAN - filled));
      span_energies(kept, kept_coded, found + 3);
    }
    found[1] = lane_sum(nonzero), found[2] = lane_sum(underflowed), found[5] = -largest_lane(-low), found[6] = largest_lane(high);
  }

  const int64_t spans_;
  double* const partial_;
};

INLINE const float* tile_of(Flat values, int64_t start, int count, float* tile) {
  return as_floats(value_at(values.data, values.dtype, start), values.dtype, count, tile);
}

// Of a tile that its scales have reached.
int count_clipped(const Job& job, const Scales& scales, const float* source, int64_t start, int count) {
  alignas(64) float tile[TILE];
  const Range range(job.element);
  const float* scaled = Range::scaled(scales, source, start, count, tile);
  Ints clipped = {};
  each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
    clipped -= range.excludes(load(scaled + at, lanes)) & ((Ints)lane_numbers() < lanes);
  });
  return lane_sum(clipped);
}

// Adds the values of a tile that a step moved, and those of them that were stored as they had been.
void add_updates(Flat before, int64_t start, int count, const float* wanted, const float* kept, int64_t* updates) {
  alignas(64) float tile[TILE];
  const float* from = tile_of(before, start, count, tile);
  Ints moved = {}, lost = {};
  each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
    const Floats x = load(from + at, lanes);
    const Ints differs = load(wanted + at, lanes) != x;
    moved -= differs, lost -= differs & (load(kept + at, lanes) == x);
  });
  __atomic_fetch_add(updates, lane_sum(moved), __ATOMIC_RELAXED);
  __atomic_fetch_add(updates + 1, lane_sum(lost), __ATOMIC_RELAXED);
}

void tally(const Work& work, const void* source, Flat coded, const uint8_t* mask, double* partial, double* sums) {
  const Tally tally(work, partial);
  each_tile(work, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    alignas(64) float tile[TILE];
    int clipped = 0;
    for (int i = 0; i < count; ++i) clipped += mask[start + i] != 0;
    tally.add_tile(start, count, values, tile_of(coded, start, count, tile), clipped);
  });
  tally.finish(sums);
}

void tally_coded(const Job& job, const void* source, Flat coded, double* partial, double* sums) {
  const Tally tally(job, partial);
  Scales scales(job);
  scales.derive(source, nullptr);
  each_tile(job, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    alignas(64) float tile[TILE];
    scales.reach_tile(values, start, count);
    tally.add_tile(start, count, values, tile_of(coded, start, count, tile), count_clipped(job, scales, values, start, count));
  });
  tally.finish(sums);
}

// `before` counts only if `updates` is not null.
void tally_round_trip(const Job& job, void* values, bool overwrite, Flat before, double* partial, double* sums, int64_t* updates) {
  if (updates) updates[0] = updates[1] = 0;
  const Tally tally(job, partial);
  const Dtype dtype = job.layout.dtype;
  Scales scales(job);
  scales.derive(values, nullptr);
  convert_all<false>(job, scales, [&](VisitTile convert) {
    each_tile(job, values, nullptr, [&](int64_t start, int count, const float* source, float*) {
      alignas(64) float coded[TILE];
      alignas(64) uint16_t halves[TILE];
      convert(start, count, source, coded);
      if (dtype != FLOAT32) store_narrow(job.layout, coded, count, halves), widen(halves, dtype, count, coded);
      tally.add_tile(start, count, source, coded, count_clipped(job, scales, source, start, count));
      if (updates) add_updates(before, start, count, source, coded, updates);
      if (overwrite) memcpy(value_at(values, dtype, start), dtype == FLOAT32 ? (void*)coded : halves, count * bytes_of(dtype));
    });
  });
  tally.finish(sums);
}

void count_updates(const Work& work, Flat before, Flat wanted, Flat kept, int64_t* updates) {
  updates[0] = updates[1] = 0;
  each_span<TILE>(work.count, work.threads, [&](int64_t start, int count) {
    alignas(64) float tiles[2][TILE];
    add_updates(before, start, count, tile_of(wanted, start, count, tiles[0]), tile_of(kept, start, count, tiles[1]), updates);
  });
}

}  // namespace
