// Codebooks: a binary search over a table's thresholds. The twin of portable/elements/table.py.
#pragma once
#include "flow.h"
#include "rounding.h"

namespace {

constexpr bool GATHERS_SLOWLY = LANES < 16;  // slower than plain loads, one value at a time

INLINE Floats gather(const float* entries, Ints index) {
#if defined(__AVX512F__)
  return _mm512_mask_i32gather_ps(Floats{}, 0xffff, (__m512i)index, entries, 4);
#elif defined(__AVX2__)
  return _mm256_mask_i32gather_ps(Floats{}, entries, (__m256i)index, (Floats)(~Ints{}), 4);
#else
  Floats found;
  for (int lane = 0; lane < LANES; ++lane) found[lane] = entries[index[lane]];
  return found;
#endif
}

// entries[index] for an index below 2^BITS. Shuffling a few registers is much quicker than a gather.
template <int BITS> INLINE Floats look_up(const float* entries, Ints index) {
  if constexpr (BITS == 0) return splat(entries[0]);
#if defined(__AVX512F__)
  else if constexpr (BITS <= 4) return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, load(entries));
  else if constexpr (BITS == 5) return _mm512_permutex2var_ps(load(entries), (__m512i)index, load(entries + 16));
  else if constexpr (BITS <= 8) {
    constexpr int HALF = 1 << (BITS - 1);
    const __mmask16 upper = _mm512_test_epi32_mask((__m512i)index, _mm512_set1_epi32(HALF));
    return _mm512_mask_blend_ps(upper, look_up<BITS - 1>(entries, index), look_up<BITS - 1>(entries + HALF, index));
  }
#elif defined(__AVX2__)
  else if constexpr (BITS <= 3) return _mm256_permutevar8x32_ps(load(entries), (__m256i)index);
  else if constexpr (BITS <= 5) {
    constexpr int HALF = 1 << (BITS - 1);
    const Floats upper = (Floats)((Words)index << (32 - BITS));
    return _mm256_blendv_ps(look_up<BITS - 1>(entries, index), look_up<BITS - 1>(entries + HALF, index), upper);
  }
#endif
  else return gather(entries, index);
}

template <int VALUE> struct Width { static constexpr int value = VALUE; };

struct Table {
  static constexpr bool HAS_UNUSUAL_CASES = false;
  Element element;
  const float *tree, *values;  // level k of the tree starts at tree[2^k]

  explicit Table(const Job& job) : element(job.element), tree(job.table), values(tree + table_stride(element.bits)) {}

  template <Rounding MODE> void round(Flow flow, Noise noise) const {
    search<MODE == STOCHASTIC, false>(flow.source, flow.target, flow.count, noise);
  }

  template <Rounding MODE> bool encode(Flow flow, Noise noise) const {
    return search<MODE == STOCHASTIC, true>(flow.source, flow.target, flow.count, noise);
  }

  template <class AnyFlow> void decode(AnyFlow flow) const {
    with_width([&, values = values](auto width) {
      flow.run([=](Floats code) INLINE_LAMBDA {
        return look_up<decltype(width)::value>(values, (Ints)code);
      });
    });
  }

  void decode_bytes(const uint8_t* __restrict codes, int count, float* __restrict target) const {
    const Code* __restrict entries = (const Code*)values;
    int at = 0;
    for (; at + 8 <= count; at += 8) {
      uint64_t eight = *(const EightBytes*)(codes + at);
#pragma GCC unroll 4
      for (int i = 0; i < 8; i += 2, eight >>= 16)
        *(EightBytes*)(target + at + i) = entries[eight & 255] | uint64_t(entries[eight >> 8 & 255]) << 32;
    }
    for (; at < count; ++at) target[at] = values[codes[at]];
  }

 private:
  // Calls body with an upper bound on the bits of a code, as a compile-time constant.
  template <class Body> INLINE void with_width(Body body) const {
    if (element.bits <= 4) return body(Width<4>{});
    if (element.bits <= 8) return body(Width<8>{});
    body(Width<16>{});
  }

  static constexpr int ABREAST = 4;  // each level waits for the one before, so several searches run side by side

  struct Search {
    Floats x, below, above;  // the last two are the nearest thresholds that x has met on either side
    Ints index;
  };

  template <int LEVEL, int MOST> INLINE void descend(Search* searches) const {
    if constexpr (LEVEL < MOST) {
      if (LEVEL >= element.bits) return;
#pragma GCC unroll 4
      for (int i = 0; i < ABREAST; ++i) {
        Search& search = searches[i];
        const Floats threshold = look_up<LEVEL>(tree + (1 << LEVEL), search.index);
        const Ints left = search.index + search.index, reached = search.x >= threshold;
        search.index = reached ? left + 1 : left;
        search.below = reached ? threshold : search.below;
        search.above = reached ? search.above : threshold;
      }
      descend<LEVEL + 1, MOST>(searches);
    }
  }

  // The thresholds hold the deterministic rounding mode. For stochastic rounding they are the values themselves.
  template <bool RANDOM, bool CODES> bool search(const float* source, float* target, int count, Noise noise) const {
    Ints nans = {};
    with_width([&, self = *this](auto width) {
      constexpr int BITS = decltype(width)::value;
      const Floats low = splat(self.element.low), high = splat(self.element.high), first = splat(self.values[0]);
      auto block = [&](int at, int left) INLINE_LAMBDA {
        Search searches[ABREAST];
#pragma GCC unroll 4
        for (int i = 0; i < ABREAST; ++i) {
          const Floats x = left > i * LANES ? load(source + at + i * LANES, smaller(LANES, left - i * LANES)) : low;
          searches[i] = {clamp(x, low, high), first, splat(INF), Ints{}};
        }
        self.template descend<0, BITS>(searches);
#pragma GCC unroll 4
        for (int i = 0; i < ABREAST; ++i) {
          auto [x, y, above, index] = searches[i];
          if constexpr (RANDOM) {
            const Ints up = (x - y) / (above - y) >= noise.next();
            y = up ? above : y;
            index = up ? index + 1 : index;
          } else if constexpr (!CODES) {
            y = look_up<BITS>(self.values, index);
          }
          if constexpr (CODES) nans |= x != x;
          y = CODES ? (Floats)index : x != x ? x : y;
          if (left > i * LANES) store(target + at + i * LANES, y, smaller(LANES, left - i * LANES));
        }
      };
      int at = 0;
      for (; at + ABREAST * LANES <= count; at += ABREAST * LANES) block(at, ABREAST * LANES);
      if (at < count) block(at, count - at);
    });
    return any_lane(nans);
  }
};

// A table of two values, under a deterministic rounding mode.
struct Pair {
  static constexpr bool HAS_UNUSUAL_CASES = false;
  float threshold, below, above;

  explicit Pair(const Job& job) : threshold(job.table[1]), below(Table(job).values[0]), above(Table(job).values[1]) {}

  template <Rounding MODE, class AnyFlow> void round(AnyFlow flow, Noise) const {
    flow.run([self = *this](Floats x) INLINE_LAMBDA {
      return x >= self.threshold ? splat(self.above) : x == x ? splat(self.below) : x;
    });
  }

  template <Rounding MODE, class AnyFlow> bool encode(AnyFlow flow, Noise) const {
    Floats nans = {};
    flow.run([&, threshold = threshold](Floats x) INLINE_LAMBDA {
      nans = x != x ? x : nans;
      return (x >= threshold) & 1;
    });
    return any_lane(nans != nans);
  }
};

}  // namespace
