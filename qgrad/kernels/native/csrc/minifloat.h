// Floating-point formats whose exponents fit float32's. The twin of portable/elements/minifloat.py.
#pragma once
#include "flow.h"
#include "rounding.h"

namespace {

struct Minifloat {
  static constexpr bool HAS_UNUSUAL_CASES = true;
  Element element;
  float smallest_normal, steps, per_steps;  // `steps` is the number of them in a binade
  uint32_t top_exponent, nan_code;

  explicit Minifloat(const Job& job)
      : element(job.element),
        smallest_normal(power_of_two(element.min_exponent)),
        steps(power_of_two(element.frac_bits)),
        per_steps(1.0f / steps) {
    const uint32_t all_ones = (1u << (element.bits - 1)) - 1;
    top_exponent = all_ones >> element.frac_bits << element.frac_bits;
    const bool has_nan = element.specials == NAN_ONLY || (element.specials == IEEE && element.frac_bits > 0);
    nan_code = element.specials == FNUZ ? all_ones + 1 : has_nan ? all_ones : 0;
  }

  // The power of two at the foot of the binade that holds `size`; subnormals count to the lowest.
  static INLINE Floats binade_of(Floats size, Floats lowest) {
    return clamp((Floats)((Words)size & EXPONENT_BITS), lowest, splat(0x1p127f));
  }

  // 2 / binade, which unlike 1 / binade is always a normal float.
  static INLINE Floats two_over(Floats binade) { return (Floats)(0x7f800000u - (Words)binade); }

  // The usual case, which may take any flow. The general one below has plain flows only.
  bool is_usual() const { return has_usual_magnitudes() && element.specials != FNUZ; }
  bool has_usual_magnitudes() const { return element.overflow == SATURATE && element.subnormals && element.frac_bits > 0; }

  template <Rounding MODE, class AnyFlow> void round(AnyFlow flow, Noise noise) const {
    const Floats lowest = splat(smallest_normal), high = splat(element.high);
    const Floats half_steps = splat(0.5f * steps), down = splat(per_steps);
    flow.run([&](Floats x) INLINE_LAMBDA {
      const Floats size = at_most(magnitude(x), high), binade = at_least((Floats)((Words)size & EXPONENT_BITS), lowest);
      return with_sign_of(round_magnitude<MODE>(size * two_over(binade) * half_steps, x, noise) * down * binade, x);
    });
  }

  // Writes sign, exponent and mantissa, and tells whether any NaN had no code.
  template <Rounding MODE, class AnyFlow> bool encode(AnyFlow flow, Noise noise) const {
    const Floats lowest = splat(smallest_normal), high = splat(element.high), half_steps = splat(0.5f * steps);
    const Words man_bits = Words{} + element.frac_bits, sign = Words{} + (1u << (element.bits - 1)), nan = Words{} + nan_code;
    Floats nans = {};
    flow.run([&](Floats x) INLINE_LAMBDA {
      const Floats size = at_most(magnitude(x), high), binade = at_least((Floats)((Words)size & EXPONENT_BITS), lowest);
      const Floats whole = round_magnitude<MODE>(size * two_over(binade) * half_steps, x, noise);
      const Words code = (((Words)binade - (Words)lowest) >> 23 << man_bits) + (Words)to_ints(whole);
      nans = x != x ? x : nans;
      return x != x ? nan : code | ((Words)((Ints)x >> 31) & sign);
    });
    return !nan_code && any_lane(nans != nans);
  }

  template <Rounding MODE> void round_unusual(Flow flow, Noise noise) const {
    if (has_usual_magnitudes()) round<MODE>(flow, noise);
    else if (!element.subnormals || element.frac_bits == 0) round_as<MODE, true>(flow, noise);
    else round_as<MODE, false>(flow, noise);
    if (element.specials == FNUZ) transform(flow.target, flow.target, flow.count, [](Floats y) INLINE_LAMBDA { return y == 0.0f ? Floats{} : y; });
  }

  template <Rounding MODE, bool COARSE> void round_as(Flow flow, Noise noise) const {
    const Floats lowest = splat(smallest_normal), high = splat(element.high);
    const Floats half_steps = splat(0.5f * steps), down = splat(per_steps);
    const bool flushes = !element.subnormals, no_mantissa = element.frac_bits == 0;
    auto rounded = [&](Floats size, Floats x) INLINE_LAMBDA {
      const Floats binade = binade_of(size, lowest);
      if constexpr (!COARSE) {
        return round_magnitude<MODE>(size * two_over(binade) * half_steps, x, noise) * down * binade;
      } else {
        const Ints one_step = flushes ? size < lowest : Ints{};
        const Floats scaled = size * two_over(binade) * (one_step ? splat(0.5f) : half_steps);
        Floats whole = round_magnitude<MODE>(scaled, x, noise);
        if (MODE == NEAREST && no_mantissa) {  // the even code is then the one with an even exponent
          const Ints even = (((Words)binade - (Words)lowest) & (1u << 23)) != 0;
          whole = even & (scaled == 1.5f) ? splat(1.0f) : whole;
        }
        return whole * (one_step ? splat(1.0f) : down) * binade;
      }
    };
    if (COARSE && element.overflow == SATURATE) {
      return flow.run([&](Floats x) INLINE_LAMBDA {
        return with_sign_of(rounded(at_most(magnitude(x), high), x), x);
      });
    }
    const Floats beyond = splat(element.specials == IEEE ? INF : NOT_A_NUMBER);
    flow.run([&](Floats x) INLINE_LAMBDA {
      Floats size = magnitude(x);
      // As in IEEE 754, rounding a finite value inward never overflows.
      if constexpr (MODE == TOWARD_ZERO) size = size < INF ? at_most(size, high) : size;
      if constexpr (MODE == FLOOR) size = (size < INF) & (x > 0.0f) ? at_most(size, high) : size;
      if constexpr (MODE == CEIL) size = (size < INF) & (x < 0.0f) ? at_most(size, high) : size;
      const Floats y = rounded(size, x);
      return with_sign_of(y > high ? beyond : y, x);
    });
  }

  // Turns rounded values into codes in place, and tells whether any had none.
  bool to_codes(float* tile, int count) const {
    const Floats lowest = splat(smallest_normal), half_steps = splat(0.5f * steps);
    const int man_bits = element.frac_bits, sign_at = element.bits - 1;
    const Words infinity = Words{} + top_exponent, nan = Words{} + nan_code;
    Ints nans = {};
    transform(tile, tile, count, [&](Floats y) INLINE_LAMBDA {
      const Floats size = magnitude(y), finite = size < INF ? size : Floats{}, binade = binade_of(finite, lowest);
      const Words exponent = ((Words)binade - (Words)lowest) >> 23;
      const Words code = (exponent << man_bits) + (Words)to_ints(finite * two_over(binade) * half_steps);
      nans |= y != y;
      return y != y ? nan : (size < INF ? code : infinity) | ((Words)y >> 31 << sign_at);
    });
    return !nan_code && any_lane(nans);
  }

  template <class AnyFlow> void decode(AnyFlow flow) const {
    const Floats lowest = splat(smallest_normal), down = splat(per_steps);
    const int man_bits = element.frac_bits, sign_at = element.bits - 1;
    const int32_t all_ones = (1u << sign_at) - 1;
    // The one code that is neither a number nor past the last of them: infinity, of either sign, or fnuz's NaN.
    const bool is_fnuz = element.specials == FNUZ;
    const int32_t special = element.specials == IEEE ? top_exponent : is_fnuz ? nan_code : -1, compared = is_fnuz ? -1 : all_ones;
    const int32_t last_number = element.specials == IEEE ? special : all_ones - (element.specials == NAN_ONLY);
    const Floats special_value = splat(is_fnuz ? NOT_A_NUMBER : INF);
    flow.run([&](Floats word) INLINE_LAMBDA {
      const Ints code = (Ints)word & all_ones, field = code >> man_bits, exponent = field > 0 ? field - 1 : field;
      const Floats binade = (Floats)((Words)lowest + ((Words)exponent << 23));
      Floats size = to_floats(code - (exponent << man_bits)) * down * binade;
      size = ((Ints)word & compared) == special ? special_value : code > last_number ? splat(NOT_A_NUMBER) : size;
      return (Words)size | ((Words)word >> sign_at << 31);
    });
  }
};

}  // namespace
