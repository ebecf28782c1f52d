// SmaQ's codes and values. The twin of portable/smaq.py, which describes the code's bits.
#pragma once
#include "rounding.h"
#include "tiles.h"

namespace {

constexpr int32_t SMAQ_ESCAPE = 2;

struct SmaqRounded {
  Floats z, size, whole;  // the z-score, its magnitude, and that in steps of its range
};

template <Rounding MODE> INLINE SmaqRounded smaq_rounded(const SmaqJob& job, Floats x, Noise& noise) {
  const Smaq& smaq = job.smaq;
  const Floats z = (x - job.mean) / job.deviation, size = magnitude(z);
  const Floats excess = at_most((size - smaq.main_threshold) * smaq.per_outlier_step, splat(smaq.outlier_codes));
  const Floats steps = size > smaq.main_threshold ? excess : at_most(size * smaq.per_main_step, splat(smaq.main_codes));
  return {z, size, round_magnitude<MODE>(steps, z, noise)};
}

// The magnitude of the z-score that `whole` steps stand for.
INLINE Floats smaq_size(const Smaq& smaq, Ints outlier, Floats whole) {
  return outlier ? whole * smaq.outlier_step + smaq.main_threshold : whole * smaq.main_step;
}

INLINE Floats smaq_value(const SmaqJob& job, Floats z) {
  return clamp(z * job.deviation + job.mean, splat(job.floor), splat(job.smaq.high));
}

// The largest z-score that has a code, and what an escape is raised to.
INLINE float smaq_reach(const Smaq& smaq) { return smaq.escapes ? smaq.outlier_threshold : INF; }
INLINE Floats smaq_lowest(const Smaq& smaq) { return splat(smaq.low == 0 ? 0 : -INF); }

// For one tile, target[i] = finish(source[i], its rounding, the reach).
template <class Finish> void smaq_each(const SmaqJob& shared, int64_t start, int count, const float* source, float* target, Finish finish) {
  with_mode(shared.smaq.rounding, [&](auto mode) {
    const SmaqJob job = shared;  // a copy that no store can reach stays in registers
    const float reach = smaq_reach(job.smaq);
    Noise noise(job.key, start, job.smaq.random_bits);
    transform(source, target, count, [&](Floats x) INLINE_LAMBDA {
      return finish(job, x, smaq_rounded<decltype(mode)::value>(job, x, noise), reach);
    });
  });
}

void smaq_round(const SmaqJob& shared, const void* source, void* target) {
  each_tile(shared, source, target, [&](int64_t start, int count, const float* values, float* results) {
    const Floats lowest = smaq_lowest(shared.smaq);
    smaq_each(shared, start, count, values, results, [=](const SmaqJob& job, Floats x, SmaqRounded rounded, float reach) INLINE_LAMBDA {
      const Floats size = smaq_size(job.smaq, rounded.size > job.smaq.main_threshold, rounded.whole);
      return rounded.size <= reach ? smaq_value(job, with_sign_of(size, rounded.z)) : at_least(x, lowest);
    });
  });
}

void smaq_codes(const SmaqJob& shared, int64_t start, int count, const float* values, float* codes) {
  smaq_each(shared, start, count, values, codes, [](const SmaqJob& job, Floats, SmaqRounded rounded, float reach) INLINE_LAMBDA {
    const Ints code = (Ints)((Words)to_ints(rounded.whole) << 2) | ((rounded.size > job.smaq.main_threshold) & 1);
    return rounded.size <= reach ? ((rounded.z < 0.0f) & (code != 0) ? code | 2 : code) : Ints{} + SMAQ_ESCAPE;
  });
}

}  // namespace
