// S2FP8's codes and values. The twin of portable/s2fp8.py, which works in float64.
//
// Here a code is estimated in float32, with a bound on the error. Only a value that lies within that bound of the
// border between two codes, a few in ten thousand, is worked out as the definition does it.
#pragma once
#include "pipeline.h"
#include "s2fp8_header.h"

namespace {

// log2(1 + f) / f over a `Split`'s mantissas, which leaves log2 within 2.2e-6; and 2^f for |f| <= 1/2, within 2.6e-6 of it.
constexpr float LOG2_ESTIMATE[] = {1.44271349f, -0.721131825f, 0.479347743f, -0.36749047f, 0.322157915f, -0.206593422f};
constexpr float EXP2_ESTIMATE[] = {0.999999261f, 0.693121808f, 0.240247449f, 0.0559179164f, 0.00957012036f};
constexpr int CODE_SHIFT = 21;  // an estimate is a code in fixed point
constexpr int32_t ONE_CODE = 1 << CODE_SHIFT;

class Squeezer {
 public:
  Squeezer(const Job& job, S2fp8Header header) : job_(job), a_(header.a), b_(header.b), is_unusual_(header.is_unusual) {
    // Counting exponents from the mean logarithm keeps the terms small, and with them their rounding errors.
    centre_ = int(__builtin_lrint(-b_ / a_));
    offset_ = float(b_ + a_ * centre_ - S2FP8_BOTTOM);
    for (int i = 0; i < 6; ++i) stretched_[i] = float(a_ * LOG2_ESTIMATE[i]);
    const double in_logarithm = (a_ * 2.6e-6 + (32 + a_) * 0x1p-22) * larger(1.0, 1 / a_);
    margin_ = int32_t(smaller((0.75 * in_logarithm + 4e-6) * 8, 0.5) * ONE_CODE);  // a step is at least 1/8 of a value
  }

  void code(int64_t start, int count, const float* values, Code* codes) const {
    alignas(64) float tile[TILE];
    logarithms(values, count, tile);
    transform(tile, tile, count, [](Floats logarithm) INLINE_LAMBDA {
      const Floats shifted = logarithm + 0x1.8p23f;  // its low bits are the nearest whole number
      const Floats y = (Floats)((Words)polynomial(logarithm - (shifted - 0x1.8p23f), EXP2_ESTIMATE) + ((Words)shifted << 23));
      return y + at_least(y, splat(4.0f));  // as bits, the code plus those of 4: codes are evenly spaced up to the fourth
    });
    const Rounding rounding = job_.element.rounding;
    if (rounding == STOCHASTIC) {
      Noise noise(job_.key, start, job_.element.random_bits);
      transform(tile, tile, count, [&](Floats estimate) INLINE_LAMBDA { return (Words)estimate - (Words)to_ints(noise.next() * float(ONE_CODE)); });
    } else if (rounding == FLOOR || rounding == CEIL) {
      const int32_t inward = rounding == FLOOR ? -1 : 0;
      each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
        store(tile + at, (Floats)((Words)load(tile + at, lanes) - (Words)((((Ints)load(values + at, lanes) >> 31) ^ inward) & ONE_CODE)));
      });
    }
    const int32_t lift = rounding == NEAREST || rounding == NEAREST_AWAY || rounding == NEAREST_UP ? ONE_CODE / 2 : rounding == TOWARD_ZERO ? 0 : ONE_CODE;
    const Words raise = uint32_t(lift + margin_) - (Words)splat(4.0f);
    const Ints twice_margin = Ints{} + 2 * margin_;
    Memo memo;
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
      const Words x = (Words)load(values + at, lanes), raised = (Words)load(tile + at, lanes) + raise;
      const Ints zero = x << 1 == 0, near = (Ints)(raised & (ONE_CODE - 1)) - twice_margin;
      store(codes + at, (Floats)((raised >> CODE_SHIFT & ~(Words)zero & 127u) | (x >> 31 << 7)));
      if (const uint32_t doubts = chosen_lanes(near & ~zero); __builtin_expect(doubts, 0))
        settle(start + at, doubts, values + at, codes + at, memo);
    });
    if (!is_unusual_) return;
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {  // their estimates mean nothing
      const Words size = (Words)magnitude(load(values + at, lanes));
      if (const uint32_t doubts = chosen_lanes((size >= EXPONENT_BITS) | (size - 1 < SMALLEST_NORMAL_BITS - 1)))
        settle(start + at, doubts, values + at, codes + at, memo);
    });
  }

 private:
  // Tensors with many values in doubt mostly repeat one magnitude.
  struct Memo {
    float size = 0, squeezed = 0;
  };

  // Of the squeezed magnitudes, in units of the smallest code.
  INLINE void logarithms(const float* values, int count, float* tile) const {
    const Squeezer own = *this;
    const Floats a = splat(float(a_)), per_a = splat(float(1 / a_));
    transform(values, tile, count, [&](Floats x) INLINE_LAMBDA {
      const Split split((Words)magnitude(x));
      const Floats f = split.mantissa - 1.0f, whole = multiply_add(to_floats(split.exponent - own.centre_), a, splat(own.offset_));
      const Floats logarithm = multiply_add(f, polynomial(f, own.stretched_), whole);
      return at_least((Ints)logarithm < 0 ? logarithm * per_a : logarithm, splat(-40.0f));
    });
  }

  // Replaces the codes of the lanes in doubt, in the vector from `start` on, with the definition's.
  __attribute__((noinline)) void settle(int64_t start, uint32_t doubts, const float* values, Code* codes, Memo& memo) const {
    alignas(64) float squeezed[LANES] = {};
    for (uint32_t left = doubts; left; left &= left - 1) {
      const int lane = __builtin_ctz(left);
      if (const float size = __builtin_fabsf(values[lane]); size != memo.size) {
        const double logarithm = __builtin_log2(size) * a_ + b_;
        memo = {size, float(__builtin_exp2(logarithm < S2FP8_BOTTOM ? (logarithm - S2FP8_BOTTOM) / a_ + S2FP8_BOTTOM : logarithm))};
      }
      squeezed[lane] = __builtin_copysignf(memo.squeezed, values[lane]);
    }
    with_mode(job_.element.rounding, [&](auto mode) {
      e5m2_.encode<decltype(mode)::value>(Flow{squeezed, squeezed, LANES}, Noise(job_.key, start, job_.element.random_bits));
    });
    for (; doubts; doubts &= doubts - 1) codes[__builtin_ctz(doubts)] = ((const Code*)squeezed)[__builtin_ctz(doubts)];
  }

  const Job& job_;
  const Minifloat e5m2_{job_};
  const double a_, b_;
  const bool is_unusual_;
  float stretched_[6], offset_;
  int32_t centre_, margin_;
};

// What each of the 256 codes stands for.
struct Entries {
  alignas(64) float values[256];

  Entries(const Job& job, S2fp8Header header) {
    const Dtype dtype = job.layout.dtype;
    const double largest = dtype == FLOAT32 ? LARGEST_FLOAT : dtype == FLOAT16 ? 0x1.ffcp15 : 0x1.fep127;
    for (int code = 0; code < 128; ++code) ((Code*)values)[code] = code;
    Minifloat(job).decode(Flow{values, values, 128});
    for (int code = 0; code < 128; ++code) {
      const double size = __builtin_exp2((__builtin_log2(values[code]) - header.b) / header.a);
      values[code] = float(size > largest ? largest : size), values[code + 128] = -values[code];
    }
  }

  template <class Index> void decode(const Index* __restrict codes, int count, float* __restrict target) const {
    const Code* __restrict entries = (const Code*)values;
    int at = 0;
#pragma GCC unroll 4
    for (; at + 2 <= count; at += 2) {
      uint64_t two = entries[codes[at]] | uint64_t(entries[codes[at + 1]]) << 32;
      asm("" : "+r"(two));  // keeps the compiler from gathering vectors, which is slower
      *(EightBytes*)(target + at) = two;
    }
    if (at < count) target[at] = values[codes[at]];
  }
};

void s2fp8_round(const Job& job, const void* source, double* partial, void* target) {
  const S2fp8Header header = s2fp8_header(job, source, partial);
  const Squeezer squeezer(job, header);
  const Entries entries(job, header);
  each_tile(job, source, target, [&](int64_t start, int count, const float* values, float* results) {
    alignas(64) Code codes[TILE];
    squeezer.code(start, count, values, codes);
    entries.decode(codes, count, results);
  });
}

void s2fp8_encode(const Job& job, const void* source, double* partial, uint8_t* packed) {
  const S2fp8Header header = s2fp8_header(job, source, partial);
  const Squeezer squeezer(job, header);
  memcpy(packed, &header, HEADER_BYTES);
  each_tile(job, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    alignas(64) Code codes[TILE];
    squeezer.code(start, count, values, codes);
    pack(codes, count, 8, packed + HEADER_BYTES + start);
  });
}

void s2fp8_decode(const Job& job, const uint8_t* packed, void* target) {
  S2fp8Header header = {};
  memcpy(&header, packed, HEADER_BYTES);
  const Entries entries(job, header);
  each_tile(job, nullptr, target, [&](int64_t start, int count, const float*, float* results) {
    entries.decode(packed + HEADER_BYTES + start, count, results);
  });
}

}  // namespace
