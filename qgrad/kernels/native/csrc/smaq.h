// SmaQ's codes and values. The twin of portable/smaq.py, which describes the code's bits.
#pragma once
#include "parallel.h"
#include "rounding.h"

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

// The magnitude of the z-score that `whole` steps stand for. Outliers are where `measure` exceeds `bound`.
INLINE Floats smaq_size(const Smaq& smaq, Floats measure, float bound, Floats whole) {
  return measure > bound ? whole * smaq.outlier_step + smaq.main_threshold : whole * smaq.main_step;
}

INLINE Floats smaq_value(const SmaqJob& job, Floats z) {
  return clamp(z * job.deviation + job.mean, splat(job.floor), splat(job.smaq.high));
}

// target[i] = finish(source[i], its rounding, the largest z-score that has a code).
template <class Finish> void smaq_each(const SmaqJob& shared, const float* source, void* target, Finish finish) {
  with_mode(shared.smaq.rounding, [&](auto mode) {
    each_span<TILE>(shared.count, shared.threads, [&](int64_t start, int count) {
      const SmaqJob job = shared;  // a copy that no store can reach stays in registers
      const float reach = job.smaq.escapes ? job.smaq.outlier_threshold : INF;
      Noise noise(job.key, start, job.smaq.random_bits);
      transform(source + start, (float*)target + start, count, [&](Floats x) INLINE_LAMBDA {
        return finish(job, x, smaq_rounded<decltype(mode)::value>(job, x, noise), reach);
      });
    });
  });
}

void smaq_round(const SmaqJob& shared, const float* source, float* target) {
  const Floats lowest = splat(shared.smaq.low == 0 ? 0 : -INF);
  smaq_each(shared, source, target, [=](const SmaqJob& job, Floats x, SmaqRounded rounded, float reach) INLINE_LAMBDA {
    const Floats size = smaq_size(job.smaq, rounded.size, job.smaq.main_threshold, rounded.whole);
    return rounded.size <= reach ? smaq_value(job, with_sign_of(size, rounded.z)) : at_least(x, lowest);
  });
}

void smaq_codes(const SmaqJob& shared, const float* source, uint32_t* codes) {
  smaq_each(shared, source, codes, [](const SmaqJob& job, Floats, SmaqRounded rounded, float reach) INLINE_LAMBDA {
    const Ints code = (Ints)((Words)to_ints(rounded.whole) << 2) | ((rounded.size > job.smaq.main_threshold) & 1);
    return rounded.size <= reach ? ((rounded.z < 0.0f) & (code != 0) ? code | 2 : code) : Ints{} + SMAQ_ESCAPE;
  });
}

void smaq_values(const SmaqJob& shared, const uint32_t* codes, float* target) {
  each_span<TILE>(shared.count, shared.threads, [&](int64_t start, int count) {
    const SmaqJob job = shared;
    transform(codes + start, target + start, count, [&](Floats word) INLINE_LAMBDA {
      const Ints code = (Ints)word;
      const Floats size = smaq_size(job.smaq, to_floats(code & 1), 0, to_floats(code >> 2));
      return smaq_value(job, with_sign_of(size, (Floats)((Words)code << 30)));
    });
  });
}

}  // namespace
