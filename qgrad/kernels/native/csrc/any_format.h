// Rounding onto whichever kind of format an element is.
#pragma once
#include "grid.h"
#include "minifloat.h"
#include "table.h"

namespace {

template <class Body> INLINE void with_format(const Job& job, Body body) {
  if (job.element.kind == GRID) return body(Grid(job));
  if (job.element.kind == FLOAT) return body(Minifloat(job));
  body(Table(job));
}

// Sends a tile through the format, to values or to codes. Returns whether some value had no code.
template <bool TO_CODES, Rounding MODE, class Format, class AnyFlow> bool convert(const Format& format, AnyFlow flow, Noise noise) {
  if constexpr (TO_CODES) return format.template encode<MODE>(flow, noise);
  else return format.template round<MODE>(flow, noise), false;
}

// The same for any format and options, with the scale in stages of its own.
template <bool TO_CODES, Rounding MODE, class Format> bool convert_in_stages(const Format& format, Flow flow, Noise noise) {
  if constexpr (Format::HAS_UNUSUAL_CASES) {
    if (!format.is_usual()) {
      format.template round_unusual<MODE>(flow, noise);
      return TO_CODES && format.to_codes(flow.target, flow.count);
    }
  }
  return convert<TO_CODES, MODE>(format, flow, noise);
}

}  // namespace
