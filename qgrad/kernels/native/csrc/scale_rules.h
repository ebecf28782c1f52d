// What a group's scale is, given its range. The twin of portable/elements/scales.py.
#pragma once
#include "interface.h"
#include "simd.h"

namespace {
using namespace qgrad;

// Read as a normal number, a subnormal code is 2^-7 plus half of its value.
INLINE Floats e4m3_value(Words code) {
  const Floats normal = (Floats)(((code & 127u) + (120u << 3)) << 20);
  return normal < 0x1p-6f ? (normal - 0x1p-7f) * 2.0f : normal;
}

// Floats from 2^14 on lie 2^-9 apart, so the sum rounds to a subnormal code.
INLINE Words e4m3_code(Floats value) {
  const Words bits = (Words)value, normal = ((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20) - (120u << 3);
  return value < 0x1p-6f ? (Words)(value + 0x1p14f) & 15u : normal;
}

// The e4m3 under `value`, or the next one where is_up(the share of a step that is left) holds.
template <class IsUp> INLINE Floats round_to_e4m3(Floats value, IsUp is_up) {
  const Floats step = at_least((Floats)((Words)value & EXPONENT_BITS), splat(0x1p-6f)) * 0.125f;
  const Floats steps = value * (Floats)(0x7f000000u - (Words)step), whole = round_down(steps);
  return (is_up(steps - whole) ? whole + 1.0f : whole) * step;
}

// Each lane is a group. A code is a scale as it is stored.
struct ScaleRules {
  ScaleRule rule;
  bool rounds_up;
  float largest, high, scale_floor, tensor_scale = 1, per_tensor_scale = 1;

  explicit ScaleRules(const Element& element)
      : rule(element.scale_rule),
        rounds_up(element.scale_rounding == SCALE_UP),
        largest(element.largest),
        high(element.high),
        scale_floor(element.scale_floor) {}

  void set_tensor_scale(float scale) { tensor_scale = scale, per_tensor_scale = 1.0f / scale; }

  INLINE int bits() const { return rule == ABSMAX || rule == AFFINE ? 32 : 8; }

  // From the largest magnitude or, for AFFINE, the reach on either side of zero.
  INLINE Words code_of(Floats most, Floats below) const {
    if (rule == ABSMAX) return (Words)float_scale(most, most / largest);
    if (rule == AFFINE) {
      const Floats span = most + below;
      return (Words)float_scale(span, span < INF ? span / largest : most / largest + below / largest);
    }
    if (rule == TWO_LEVEL) {
      const Floats wanted = clamp(most / largest / tensor_scale, splat(scale_floor), splat(448.0f));
      return e4m3_code(rounds_up ? round_to_e4m3(wanted, [](Floats rest) INLINE_LAMBDA { return rest > 0.0f; }) : wanted);
    }
    const Floats top = splat(largest);
    Ints exponent = ((Ints)most >> 23) - ((Ints)top >> 23) + 127;
    if (rule == POW2_CEIL) exponent -= (((Words)most & MANTISSA_BITS) > ((Words)top & MANTISSA_BITS)) & (most >= SMALLEST_NORMAL);
    return (Words)(exponent < 0 ? Ints{} : exponent > 254 ? Ints{} + 254 : exponent);
  }

  // What takes values back from the element format.
  INLINE Floats down_of(Words code) const {
    if (bits() == 32) return (Floats)code;
    if (rule == TWO_LEVEL) return e4m3_value(code) * tensor_scale;
    return code == 0 ? splat(0x1p-127f) : (Floats)(code << 23);
  }

  // Not 1 / down for E8M0: where subnormals are flushed, that is infinite for a block of zeros.
  INLINE Floats up_of(Words code) const {
    if (bits() == 32) return 1.0f / at_least((Floats)code, splat(SMALLEST_NORMAL));
    return rule == TWO_LEVEL ? per_tensor_scale / at_least(e4m3_value(code), splat(0x1p-9f)) : down_of(254u - code);
  }

  INLINE Floats zero_point_of(Words code, Floats below) const {
    const Floats zero = at_most(round_even(below / at_least((Floats)code, splat(SMALLEST_NORMAL))), splat(high));
    return zero > 0.0f ? zero : Floats{};
  }

 private:
  static INLINE Floats float_scale(Floats span, Floats quotient) {
    return span == 0.0f ? Floats{} : clamp(quotient, splat(SMALLEST_NORMAL), splat(LARGEST_FLOAT));
  }
};

}  // namespace
