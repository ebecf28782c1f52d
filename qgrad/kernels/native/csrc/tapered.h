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

// Decodes bytes without looking them up, if the table has the lines of `_lines` in kernels/formats.py.
inline bool decode_by_lines(const Job& job, const uint8_t* codes, const UnscalingFlow flow) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Code* lines = (const Code*)job.table + 2 * (table_stride(8) + BINADES);
  if (!lines[0] || flow.shift < 4 || flow.count % 16) return false;
  __m256i slopes[LINES], intercepts[LINES];
  for (int at = 0; at < LINES; ++at) slopes[at] = _mm256_set1_epi16(lines[at]), intercepts[at] = _mm256_set1_epi16(lines[LINES + at]);
  const float high = Table(job).values[255];
  uint32_t high_bits;
  memcpy(&high_bits, &high, 4);
  const __m256i zero_code = _mm256_set1_epi16(job.element.zero_code), top = _mm256_set1_epi16(high_bits >> 16);
  for (int first = 0, block = flow.shift < 12 ? 1 << flow.shift : TILE; first < flow.count; first += block) {
    const float down = flow.down[first / block];
    for (int at = first, end = smaller(first + block, flow.count); at < end; at += 16) {
      // Unpacking works within each half of a vector, so the middle quarters change places first.
      const __m128i bytes = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i*)(codes + at)), 0xd8);
      const __m256i rank = _mm256_sub_epi16(_mm256_cvtepu8_epi16(bytes), zero_code), size = _mm256_abs_epi16(rank);
      __m256i bits = top;
#pragma GCC unroll 6
      for (int i = 0; i < LINES; ++i) bits = _mm256_min_epu16(bits, _mm256_add_epi16(_mm256_mullo_epi16(size, slopes[i]), intercepts[i]));
      bits = _mm256_sign_epi16(bits, size) | (rank & _mm256_set1_epi16(-0x8000));
      store(flow.target + at, (Floats)_mm256_unpacklo_epi16(__m256i{}, bits) * down);
      store(flow.target + at + 8, (Floats)_mm256_unpackhi_epi16(__m256i{}, bits) * down);
    }
    if (!(__builtin_fabsf(down * high) <= flow.limit))
      transform(flow.target + first, flow.target + first, smaller(block, flow.count - first),
                [=](Floats y) INLINE_LAMBDA { return clamp(y, splat(-flow.limit), splat(flow.limit)); });
  }
  return true;
#else
  return false;
#endif
}

}  // namespace
