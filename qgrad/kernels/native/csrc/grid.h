// Evenly spaced values: fixed point and integers. The twin of portable/elements/grid.py.
#pragma once
#include "flow.h"
#include "rounding.h"

namespace {

struct Grid {
  static constexpr bool HAS_UNUSUAL_CASES = true;
  Element element;
  float step, per_step;

  explicit Grid(const Job& job)
      : element(job.element), step(power_of_two(-element.frac_bits)), per_step(power_of_two(element.frac_bits)) {}

  // The usual case, which may take any flow. The general one below has plain flows only.
  bool is_usual() const { return element.overflow == SATURATE && element.bits < 32; }

  template <Rounding MODE, class AnyFlow> void round(AnyFlow flow, Noise noise) const {
    const Floats low = splat(element.low), high = splat(element.high), up = splat(per_step), down = splat(step);
    flow.run([&](Floats x) INLINE_LAMBDA {
      x = clamp(x, low, high);
      return round_signed<MODE>(x * up, x, noise) * down + 0.0f;  // adding zero turns -0 into 0
    });
  }

  // Writes two's complement codes, and tells whether any value had none.
  template <Rounding MODE, class AnyFlow> bool encode(AnyFlow flow, Noise noise) const {
    const Floats low = splat(element.low), high = splat(element.high), up = splat(per_step);
    Floats nans = {};
    flow.run([&](Floats x) INLINE_LAMBDA {
      x = clamp(x, low, high);
      const Floats steps = round_signed<MODE>(x * up, x, noise);
      nans = x != x ? x : nans;
      return x != x ? Ints{} : to_ints(steps);
    });
    return any_lane(nans != nans);
  }

  template <Rounding MODE> void round_unusual(Flow flow, Noise noise) const {
    if (element.overflow == SATURATE) return round<MODE>(flow, noise);
    const Floats low = splat(element.low), high = splat(element.high), up = splat(per_step), down = splat(step);
    if (element.overflow == TO_INFINITY) {
      return flow.run([&](Floats x) INLINE_LAMBDA {
        const Floats y = round_signed<MODE>(x * up, x, noise) * down + 0.0f;
        return y > high ? splat(INF) : y < low ? splat(-INF) : y;
      });
    }
    const float period = power_of_two(element.bits), per_period = 1.0f / period;
    const float first = element.is_signed ? -0.5f * period : 0.0f;
    flow.run([&](Floats x) INLINE_LAMBDA {
      // Past 2^64 every float is a whole number of periods; x - x makes an infinity NaN.
      Floats steps = round_signed<MODE>(clamp(x * up, splat(-0x1p64f), splat(0x1p64f)), x, noise);
      steps -= round_even(steps * per_period) * period;
      steps = steps < first ? steps + period : steps >= first + period ? steps - period : steps;
      return clamp(steps * down, low, high) + (x - x);
    });
  }

  // Turns rounded values into codes in place, and tells whether any had none.
  bool to_codes(float* tile, int count) const {
    const Floats up = splat(per_step);
    Ints lost = {};
    transform(tile, tile, count, [&](Floats y) INLINE_LAMBDA {
      const Ints finite = magnitude(y) < INF;
      lost |= ~finite;
      const Floats steps = finite ? y * up : Floats{};
      return to_ints(steps >= 0x1p31f ? steps - 0x1p32f : steps);
    });
    return any_lane(lost);
  }

  template <class AnyFlow> void decode(AnyFlow flow) const {
    const Floats down = splat(step);
    if (!element.is_signed && element.bits == 32) {
      return flow.run([&](Floats code) INLINE_LAMBDA {
        return __builtin_convertvector((Words)code, Floats) * down;
      });
    }
    const int spare = element.is_signed ? 32 - element.bits : 0;
    flow.run([&](Floats code) INLINE_LAMBDA {
      return to_floats((Ints)((Words)code << spare) >> spare) * down;
    });
  }
};

}  // namespace
