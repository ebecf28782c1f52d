// Rounding to whole numbers, which every element format is built on.
#pragma once
#include "interface.h"
#include "random.h"

namespace {
using namespace qgrad;

// `scaled` is x times a positive factor. Where that underflowed, keep a trace of x to round away from zero.
INLINE Floats keep_nonzero(Floats scaled, Floats x) {
  return (scaled == 0.0f) & (x != 0.0f) ? (Floats)((Words)scaled | 1u) : scaled;
}

// Rounds `size`, a multiple of |x|, as the mode would round it with the sign of x.
template <Rounding MODE> INLINE Floats round_magnitude(Floats size, Floats x, Noise& noise) {
  if constexpr (MODE == NEAREST) return round_even(size);
  if constexpr (MODE == FLOOR || MODE == CEIL) size = keep_nonzero(size, x);
  const Floats whole = round_down(size), rest = size - whole;
  if constexpr (MODE == STOCHASTIC) return rest >= noise.next() ? whole + 1.0f : whole;
  if constexpr (MODE == NEAREST_AWAY) return rest >= 0.5f ? whole + 1.0f : whole;
  if constexpr (MODE == NEAREST_UP) return (rest > 0.5f) | ((rest == 0.5f) & (x > 0.0f)) ? whole + 1.0f : whole;
  if constexpr (MODE == FLOOR) return (rest > 0.0f) & (x < 0.0f) ? whole + 1.0f : whole;
  if constexpr (MODE == CEIL) return (rest > 0.0f) & (x > 0.0f) ? whole + 1.0f : whole;
  return whole;
}

template <Rounding MODE> INLINE Floats round_signed(Floats scaled, Floats x, Noise& noise) {
  if constexpr (MODE == NEAREST) return round_even(scaled);
  return with_sign_of(round_magnitude<MODE>(magnitude(scaled), x, noise), x);
}

template <Rounding VALUE> struct Mode { static constexpr Rounding value = VALUE; };

// Calls body with the rounding mode as a compile-time constant.
template <class Body> INLINE void with_mode(Rounding rounding, Body body) {
  switch (rounding) {
    case NEAREST: return body(Mode<NEAREST>{});
    case STOCHASTIC: return body(Mode<STOCHASTIC>{});
    case NEAREST_AWAY: return body(Mode<NEAREST_AWAY>{});
    case NEAREST_UP: return body(Mode<NEAREST_UP>{});
    case TOWARD_ZERO: return body(Mode<TOWARD_ZERO>{});
    case FLOOR: return body(Mode<FLOOR>{});
    default: return body(Mode<CEIL>{});
  }
}

}  // namespace
