// How a tile reaches an element format and leaves it. A format hands a flow its function of one vector.
#pragma once
#include "packing.h"

namespace {
using namespace qgrad;

struct Flow {
  const float* source;
  float* target;
  int count;

  template <class Function> INLINE void run(Function function) const { transform(source, target, count, function); }
};

// Scales on the way in, and scales back or adds zero points on the way out, within the format's own loop.
// Value i of the tile belongs to group i >> shift.
template <bool TO_CODES> struct ScalingFlow : Flow {
  int shift;
  const float *up, *down, *zero_points;  // the last are int32s, or null
  float high, limit, positive_floor;
  const float* upcoming;  // what to fetch meanwhile: measuring alone is too quick to hide the wait for memory

  template <class Function> INLINE void run(Function function) const {
    if (zero_points) return run_as<true, false>(function);
    if (positive_floor > 0) return run_as<false, true>(function);
    run_as<false, false>(function);
  }

 private:
  template <bool SHIFTED, bool KEEP_POSITIVE, class Function> INLINE void run_as(Function function) const {
    const ScalingFlow flow = *this;
    const Floats limit = splat(flow.limit), negative_limit = -limit;
    const Floats floor = splat(flow.positive_floor), high = splat(flow.high);
    transform_at(flow.source, flow.target, flow.count, [&](Floats x, int64_t at) INLINE_LAMBDA {
      __builtin_prefetch(flow.upcoming + at, 0, 2);
      const int64_t group = at >> flow.shift;
      Floats scaled = x * flow.up[group];
      Words zero = {};
      if constexpr (KEEP_POSITIVE) scaled = x > 0.0f ? at_least(scaled, floor) : scaled;
      if constexpr (SHIFTED) {
        zero += ((const Code*)flow.zero_points)[group];
        const Floats low = -to_floats((Ints)zero);
        scaled = clamp(scaled, low, high + low);
      }
      if constexpr (TO_CODES) return (Floats)((Words)function(scaled) + zero);
      else return clamp((Floats)function(scaled) * flow.down[group], negative_limit, limit);
    });
  }
};

// Scales back what a format decodes, within its own loop. Value i of the tile belongs to group i >> shift.
struct UnscalingFlow : Flow {
  int shift;
  const float* down;
  float limit;

  template <class Function> INLINE void run(Function function) const {
    const UnscalingFlow flow = *this;
    const Floats limit = splat(flow.limit), negative_limit = -limit;
    transform_at(flow.source, flow.target, flow.count, [&](Floats code, int64_t at) INLINE_LAMBDA {
      return clamp((Floats)function(code) * flow.down[at >> flow.shift], negative_limit, limit);
    });
  }
};

}  // namespace
