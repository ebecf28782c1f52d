// The random Hadamard transform. The twin of portable/hadamard.py, which explains it.
#pragma once
#include "interface.h"
#include "parallel.h"
#include "random.h"

namespace {
using namespace qgrad;

// The butterflies between lanes 1, 2, ... places apart, up to half of `width` or of a vector.
template <int DISTANCE = 1> INLINE Floats mix_lanes(Floats x, int width) {
  if constexpr (DISTANCE < LANES) {
    if (DISTANCE >= width) return x;
    Floats partner;
    for (int lane = 0; lane < LANES; ++lane) partner[lane] = x[lane ^ DISTANCE];
    const Words minus = (lane_numbers() & DISTANCE) * (SIGN_BIT / DISTANCE);
    return mix_lanes<2 * DISTANCE>(partner + (Floats)((Words)x ^ minus), width);
  } else {
    return x;
  }
}

// The butterflies between `count` whole vectors, in runs of `run`.
INLINE void mix_vectors(Floats* vectors, int count, int run) {
  for (int distance = 1; distance < run; distance *= 2)
    for (int start = 0; start < count; start += 2 * distance)
      for (int at = start; at < start + distance; ++at) {
        const Floats a = vectors[at], b = vectors[at + distance];
        vectors[at] = a + b, vectors[at + distance] = a - b;
      }
}

// The tensor is (runs, width, inner). Source and target may be the same array.
void hadamard(const Work& work, int width, int64_t inner, const float* source, float* target) {
  alignas(64) float gains[WIDEST_HADAMARD];
  const Noise noise(work.key, 0, 1);
  const float gain = float(1 / __builtin_sqrt(width));
  for (int at = 0; at < WIDEST_HADAMARD; ++at)
    gains[at] = at >= width ? gains[at - width] : hash(noise.counter[0] + at, noise.salt) >> 31 ? -gain : gain;

  if (inner == 1) {
    return each_span<WIDEST_HADAMARD>(work.count, work.threads, [&](int64_t start, int count) {
      Floats vectors[WIDEST_HADAMARD / LANES];
      each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
        vectors[at / LANES] = mix_lanes(load(source + start + at, lanes) * load(gains + at), width);
      });
      mix_vectors(vectors, count / LANES, width / LANES);
      each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA { store(target + start + at, vectors[at / LANES], lanes); });
    });
  }
  each_item(work.count / width / inner, work.count, work.threads, [&](int64_t run) {
    Floats vectors[WIDEST_HADAMARD];
    each_vector(inner, [&](int64_t column, int lanes) INLINE_LAMBDA {
      const int64_t first = run * width * inner + column;
      for (int row = 0; row < width; ++row) vectors[row] = load(source + first + row * inner, lanes) * gains[row];
      mix_vectors(vectors, width, width);
      for (int row = 0; row < width; ++row) store(target + first + row * inner, vectors[row], lanes);
    });
  });
}

}  // namespace
