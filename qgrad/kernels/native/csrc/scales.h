// Works out, stores, loads and applies the scales of a tensor's groups. The twin of portable/elements/scales.py.
#pragma once
#include "flow.h"
#include "groups.h"
#include "packing.h"
#include "rounding.h"

namespace {

class Scales {
 public:
  explicit Scales(const Job& job)
      : job_(job),
        rule_(job.element.scale_rule),
        sections_(sections_of(job)),
        shift_(rule_ ? even_block_shift(job.groups) : 0),
        up_(job.scratch),
        down_(up_ + job.groups.count),
        zero_(down_ + job.groups.count) {}

  // Derives the scales, and writes them into `packed` unless that is null. Those of even blocks wait for
  // `reach_tile`, so that the tensor is read once.
  void derive(const void* source, uint8_t* packed) {
    packed_ = packed;
    by_tile_ = shift_ && rule_ != TWO_LEVEL && !job_.given;
    if (!rule_ || by_tile_) return;
    if (job_.given) {
      const int64_t groups = job_.groups.count;
      each_vector(groups, [&](int64_t at, int lanes) INLINE_LAMBDA {
        const Floats below = load(job_.given + at, lanes), above = load(job_.given + groups + at, lanes);
        store(up_ + at, rule_ == AFFINE ? above : at_least(above, below), lanes);
        store(zero_ + at, below, lanes);
      });
    } else if (rule_ == AFFINE) {
      measure<POSITIVE>(job_, source, up_);
      measure<NEGATIVE>(job_, source, zero_);
    } else {
      measure<EITHER>(job_, source, up_);
    }
    if (rule_ == TWO_LEVEL) derive_tensor_scale();
    each_span<TILE>(job_.groups.count, job_.threads, [&](int64_t first, int count) { from_maxima(first, count); });
  }

  void store_zero_points() const {
    if (rule_ != AFFINE) return;
    const int bits = job_.element.bits;
    each_span<TILE>(job_.groups.count, job_.threads, [&](int64_t first, int count) {
      pack((const Code*)zero_ + first, count, bits, packed_ + sections_.zero_points + first / 8 * bits);
    });
  }

  void load_from(const uint8_t* packed) {
    if (rule_ == TWO_LEVEL) memcpy(&tensor_scale_, packed, 4);
    const int bits = job_.element.bits;
    each_span<TILE>(job_.groups.count, job_.threads, [&](int64_t first, int count) {
      unpack(packed + sections_.scales + first / 8 * scale_bits(), count, scale_bits(), (Code*)down_ + first);
      transform(down_ + first, down_ + first, count, [&](Floats code) INLINE_LAMBDA { return scale_of((Words)code); });
      if (rule_ == AFFINE) unpack(packed + sections_.zero_points + first / 8 * bits, count, bits, (Code*)zero_ + first);
    });
  }

  // To be called on each tile before it is scaled.
  void reach_tile(const float* source, int64_t start, int count) const {
    if (!by_tile_) return;
    const int64_t first = start >> shift_;
    if (rule_ == AFFINE) {
      measure_blocks<POSITIVE>(source, count, shift_, up_ + first);
      measure_blocks<NEGATIVE>(source, count, shift_, zero_ + first);
    } else {
      measure_blocks<EITHER>(source, count, shift_, up_ + first);
    }
    from_maxima(first, int(ceil_div(count, 1 << shift_)));
  }

  // `scaling_flow` needs every vector to lie within one group, and at most one adjustment.
  bool can_flow() const { return (shift_ || job_.groups.count == 1) && !(rule_ == AFFINE && job_.element.positive_floor > 0); }

  template <bool TO_CODES> ScalingFlow<TO_CODES> scaling_flow(Flow flow, int64_t start) const {
    const int shift = shift_ ? shift_ : 62;
    const int64_t first = start >> shift;
    const Element& element = job_.element;
    const float* upcoming = job_.upcoming ? job_.upcoming + start : flow.source + (start + 2 * TILE <= job_.count ? TILE : 0);
    return {flow, shift, up_ + first, down_ + first, rule_ == AFFINE ? zero_ + first : nullptr,
            element.high, element.limit, element.positive_floor, upcoming};
  }

  UnscalingFlow unscaling_flow(Flow flow, int64_t start) const {
    const int shift = shift_ ? shift_ : 62;
    return {flow, shift, down_ + (start >> shift), job_.element.limit};
  }

  // The tile at `start` in units of the element format: `source` itself, or else `tile`.
  const float* scale_tile(const float* source, int64_t start, int count, float* tile) const {
    if (!rule_) return source;
    if (job_.element.rounding == FLOOR || job_.element.rounding == CEIL)
      apply(up_, source, tile, start, count, [](Floats x, Floats up) INLINE_LAMBDA { return keep_nonzero(x * up, x); });
    else
      apply(up_, source, tile, start, count, [](Floats x, Floats up) INLINE_LAMBDA { return x * up; });
    return tile;
  }

  void unscale_tile(const float* tile, int64_t start, int count, float* target) const {
    const Floats limit = splat(job_.element.limit), negative_limit = -limit;
    apply(down_, tile, target, start, count, [=](Floats y, Floats down) INLINE_LAMBDA {
      return clamp(y * down, negative_limit, limit);
    });
  }

  // tile[i] = function(tile[i], its zero point), if there are zero points.
  template <class Function> void with_zero_points(float* tile, int64_t start, int count, Function function) const {
    if (rule_ != AFFINE) return;
    apply(zero_, tile, tile, start, count, [=](Floats x, Floats zero) INLINE_LAMBDA { return (Floats)function(x, (Ints)zero); });
  }

 private:
  int scale_bits() const { return rule_ == ABSMAX || rule_ == AFFINE ? 32 : 8; }

  void derive_tensor_scale() {
    float most = 0;
    each_span<TILE>(job_.groups.count, 1, [&](int64_t first, int count) {
      most = larger(most, largest_lane(lane_maxima<POSITIVE>(up_ + first, count)));
    });
    const float least = SMALLEST_NORMAL / larger(job_.element.scale_floor, 0x1p-9f);
    tensor_scale_ = smaller(larger(most / (448.0f * job_.element.largest), least), 0x1p119f);
    if (packed_) memcpy(packed_, &tensor_scale_, 4);
  }

  static INLINE Floats float_scale(Floats span, Floats quotient) {
    return span == 0.0f ? Floats{} : clamp(quotient, splat(SMALLEST_NORMAL), splat(LARGEST_FLOAT));
  }

  // Read as a normal number, a subnormal code is 2^-7 plus half of its value.
  static INLINE Floats e4m3_value(Words code) {
    const Floats normal = (Floats)(((code & 127u) + (120u << 3)) << 20);
    return normal < 0x1p-6f ? (normal - 0x1p-7f) * 2.0f : normal;
  }

  // Floats from 2^14 on lie 2^-9 apart, so the sum rounds to a subnormal code.
  static INLINE Words e4m3_code(Floats value) {
    const Words bits = (Words)value, normal = ((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20) - (120u << 3);
    return value < 0x1p-6f ? (Words)(value + 0x1p14f) & 15u : normal;
  }

  // What a stored scale stands for.
  INLINE Floats scale_of(Words code) const {
    if (rule_ == ABSMAX || rule_ == AFFINE) return (Floats)code;
    if (rule_ == TWO_LEVEL) return e4m3_value(code) * tensor_scale_;
    return code == 0 ? splat(0x1p-127f) : (Floats)(code << 23);
  }

  // The stored form of the scale, from the largest magnitude or, for AFFINE, the reach on either side of zero.
  INLINE Words code_of(Floats most, Floats below) const {
    const Floats largest = splat(job_.element.largest);
    if (rule_ == ABSMAX) return (Words)float_scale(most, most / largest);
    if (rule_ == AFFINE) {
      const Floats span = most + below;
      return (Words)float_scale(span, span < INF ? span / largest : most / largest + below / largest);
    }
    if (rule_ == TWO_LEVEL)
      return e4m3_code(clamp(most / largest / tensor_scale_, splat(job_.element.scale_floor), splat(448.0f)));
    Ints exponent = ((Ints)most >> 23) - ((Ints)largest >> 23) + 127;
    if (rule_ == POW2_CEIL)
      exponent -= (((Words)most & MANTISSA_BITS) > ((Words)largest & MANTISSA_BITS)) & (most >= SMALLEST_NORMAL);
    return (Words)(exponent < 0 ? Ints{} : exponent > 254 ? Ints{} + 254 : exponent);
  }

  // Turns the maxima in up_ and zero_ into factors and zero points.
  void from_maxima(int64_t first, int count) const {
    alignas(64) Code codes[TILE];
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
      const int64_t group = first + at;
      Floats zero = rule_ != AFFINE ? Floats{} : load(zero_ + group, lanes);
      const Words code = code_of(load(up_ + group, lanes), zero);
      const Floats down = scale_of(code), divisor = scale_bits() == 32 ? at_least(down, splat(SMALLEST_NORMAL)) : down;
      // Not 1 / down for E8M0: where subnormals are flushed, that is infinite for a block of zeros.
      const Floats up = rule_ == TWO_LEVEL    ? 1.0f / tensor_scale_ / at_least(e4m3_value(code), splat(0x1p-9f))
                        : scale_bits() == 32 ? 1.0f / divisor
                                             : scale_of(254u - code);
      store(up_ + group, up, lanes);
      store(down_ + group, down, lanes);
      store(codes + at, (Floats)code);
      if (rule_ == AFFINE) {
        zero = at_most(round_even(zero / divisor), splat(job_.element.high));
        store(zero_ + group, (Floats)to_ints(zero > 0.0f ? zero : Floats{}), lanes);
      }
    });
    if (packed_) pack(codes, count, scale_bits(), packed_ + sections_.scales + first * (scale_bits() / 8));
  }

  // target[i] = function(source[i], the entry of `per_group` for value start + i). Entries pass as bits.
  template <class Function>
  void apply(const float* per_group, const float* source, float* target, int64_t start, int count, Function function) const {
    auto entry = [](const float* at) INLINE_LAMBDA { return (Floats)(Words{} + *(const Code*)at); };
    if (const int shift = shift_) {
      const float* entries = per_group + (start >> shift);
      return each_vector(count, [=](int64_t at, int lanes) INLINE_LAMBDA {
        store(target + at, function(load(source + at, lanes), entry(entries + (at >> shift))), lanes);
      });
    }
    const bool one_per_run = job_.groups.inner == 1;
    each_run(job_.groups, start, count, [=](int offset, int length, int64_t group) INLINE_LAMBDA {
      if (one_per_run) {
        const Floats shared = entry(per_group + group);
        return transform(source + offset, target + offset, length, [=](Floats x) INLINE_LAMBDA { return function(x, shared); });
      }
      each_vector(length, [=](int64_t at, int lanes) INLINE_LAMBDA {
        store(target + offset + at, function(load(source + offset + at, lanes), load(per_group + group + at, lanes)), lanes);
      });
    });
  }

  const Job job_;
  const ScaleRule rule_;
  const Sections sections_;
  const int shift_;
  float *const up_, *const down_, *const zero_;  // zero_ ends up holding int32s
  float tensor_scale_ = 1;
  uint8_t* packed_ = nullptr;
  bool by_tile_ = false;
};

}  // namespace
