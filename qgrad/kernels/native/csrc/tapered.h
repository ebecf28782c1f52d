// A shortcut through tables that are evenly spaced within each binade, such as dyn8: the exponent tells the
// step, so nothing is searched. The results are those of table.h, for nearest and stochastic rounding and up to 8 bits.
#pragma once
#include "flow.h"
#include "table.h"

namespace {

// A word per binade, of which only the eight bits from SHIFT up count.
template <int SHIFT> struct PerBinade {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i lower, upper;  // two shuffles of bytes take the place of four of words and three blends

  explicit PerBinade(const float* entries) {
    uint8_t bytes[BINADES];
    for (int i = 0; i < BINADES; ++i) bytes[i] = uint8_t(((const Code*)entries)[i] >> SHIFT);
    lower = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)bytes));
    upper = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)bytes + 1));
  }

  INLINE Words operator[](Ints binade) const {
    const Words index = (Words)binade + 0x80808070u;  // a byte with its top bit set selects zero
    return (Words)(_mm256_shuffle_epi8(lower, (__m256i)index) | _mm256_shuffle_epi8(upper, (__m256i)(index ^ 0x80u))) << SHIFT;
  }
#else
  const float* entries;

  explicit PerBinade(const float* entries) : entries(entries) {}
  INLINE Words operator[](Ints binade) const { return (Words)look_up<5>(entries, binade); }
#endif
};

struct Tapered {
  static constexpr bool HAS_UNUSUAL_CASES = false;
  Element element;
  PerBinade<23> per_steps;  // powers of two
  PerBinade<0> offsets;     // an entry's code is its offset plus its value in steps

  explicit Tapered(const Job& job)
      : element(job.element),
        per_steps(job.table + 2 * table_stride(element.bits)),
        offsets(job.table + 2 * table_stride(element.bits) + BINADES) {}

  template <Rounding MODE, class AnyFlow> void round(AnyFlow flow, Noise noise) const { run<MODE, false>(flow, noise); }
  template <Rounding MODE, class AnyFlow> bool encode(AnyFlow flow, Noise noise) const { return run<MODE, true>(flow, noise); }

 private:
  template <Rounding MODE, bool CODES, class AnyFlow> bool run(AnyFlow flow, Noise noise) const {
    const Tapered self = *this;
    const Floats low = splat(element.low), high = splat(element.high);
    const Floats under_all = splat(power_of_two(element.min_exponent - 1));  // binade 0 reaches down to zero
    const Ints zero_code = Ints{} + element.zero_code;
    Floats nans = {};
    flow.run([&](Floats x) INLINE_LAMBDA {
      x = clamp(x, low, high);
      const Ints binade = ((Ints)at_least(under_all, magnitude(x)) - (Ints)under_all) >> 23;  // 0 for NaN
      const Floats per_step = (Floats)self.per_steps[binade], step = (Floats)(0x7f000000u - (Words)per_step);
      auto offset = [&]() INLINE_LAMBDA { return (Ints)self.offsets[binade]; };
      const Floats scaled = x * per_step;
      Floats steps;
      if constexpr (MODE == STOCHASTIC) {
        steps = round_down(scaled);
        steps = scaled - steps >= noise.next() ? steps + 1.0f : steps;
      } else {
        steps = round_even(scaled);  // a tie goes the other way where even steps have odd codes
        const Floats error = scaled - steps;
        if (__builtin_expect(any_equal(magnitude(error), 0.5f), 0))
          steps = (magnitude(error) == 0.5f) & (((offset() + zero_code) & 1) != 0) ? scaled + error : steps;
      }
      if constexpr (!CODES) return steps * step + 0.0f;
      nans += x;  // x is bounded, so only a NaN makes this one
      return (Floats)((Words)to_ints(steps) + (Words)(x < 0.0f ? zero_code - offset() : zero_code + offset()));
    });
    return any_lane(nans != nans);
  }
};

}  // namespace
