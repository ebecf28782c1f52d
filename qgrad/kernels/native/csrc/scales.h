// Works out, stores, loads and applies the scales of a tensor's groups.
#pragma once
#include "flow.h"
#include "groups.h"
#include "packing.h"
#include "refining.h"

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
        zero_(down_ + job.groups.count),
        rules_(job.element) {}

  // Derives the scales, and writes them into `packed` unless that is null. Those of even blocks wait for
  // `reach_tile`, so that the tensor is read once.
  void derive(const void* source, uint8_t* packed) {
    packed_ = packed;
    const bool searches = job_.element.trial_count;
    by_tile_ = shift_ && !job_.given && !job_.scales && (searches ? job_.groups.block <= SUM_SPAN : rule_ != TWO_LEVEL);
    if (by_tile_ && rule_ == TWO_LEVEL) {
      measure<EITHER>(job_, source, up_);
      derive_tensor_scale();
    }
    if (!rule_ || by_tile_) return;
    derive_all(source, packed);
    if (job_.element.scale_rounding == EDEN && !job_.scales) correct(source);
  }

  // All at once, and without EDEN's correction.
  void derive_all(const void* source, uint8_t* packed) {
    packed_ = packed;
    if (job_.scales) return take_table();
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
    if (job_.element.trial_count) search_ranges(job_, rules_, source, up_, zero_);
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
    if (rule_ == TWO_LEVEL) memcpy(&rules_.tensor_scale, packed, 4);
    const int bits = job_.element.bits;
    each_span<TILE>(job_.groups.count, job_.threads, [&](int64_t first, int count) {
      unpack(packed + sections_.scales + first / 8 * scale_bits(), count, scale_bits(), (Code*)down_ + first);
      transform(down_ + first, down_ + first, count, [&](Floats code) INLINE_LAMBDA { return rules_.down_of((Words)code); });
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
    } else if (rule_ != TWO_LEVEL) {
      measure_blocks<EITHER>(source, count, shift_, up_ + first);
    }
    const int blocks = int(ceil_div(count, 1 << shift_));
    if (job_.element.trial_count) {
      Job tile = job_;
      tile.count = count, tile.threads = 1, tile.layout = {}, tile.groups = {1, count, 1, job_.groups.block, blocks};
      search_ranges(tile, rules_, source, up_ + first, zero_ + first);
    }
    from_maxima(first, blocks);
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
  int scale_bits() const { return rules_.bits(); }

  void set_tensor_scale(float scale) {
    rules_.set_tensor_scale(scale);
    if (packed_) memcpy(packed_, &scale, 4);
  }

  void derive_tensor_scale() {
    float most = 0;
    each_span<TILE>(job_.groups.count, 1, [&](int64_t first, int count) {
      most = larger(most, largest_lane(lane_maxima<POSITIVE>(up_ + first, count)));
    });
    const Element& element = job_.element;
    const float least = SMALLEST_NORMAL / larger(element.scale_floor, 0x1p-9f);
    set_tensor_scale(smaller(larger(most / (element.scale_top * element.largest), least), 0x1p119f));
  }

  // Calls code_of(group, lanes) for these groups, and makes its codes their stored scales.
  template <class CodeOf> INLINE void store_codes(int64_t first, int count, CodeOf code_of) const {
    alignas(64) Code codes[TILE];
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA { store(codes + at, (Floats)code_of(first + at, lanes)); });
    if (packed_) pack(codes, count, scale_bits(), packed_ + sections_.scales + first * (scale_bits() / 8));
  }

  // Turns the maxima in up_ and zero_ into factors and zero points.
  void from_maxima(int64_t first, int count) const {
    const bool is_eden = job_.element.scale_rounding == EDEN;
    store_codes(first, count, [is_eden, rules = rules_, up = up_, down = down_, zero = zero_](int64_t group, int lanes) INLINE_LAMBDA {
      const Floats below = rules.rule != AFFINE ? Floats{} : load(zero + group, lanes);
      const Words code = rules.code_of(load(up + group, lanes), below);
      store(up + group, rules.up_of(code), lanes);
      store(down + group, rules.down_of(code), lanes);
      if (rules.rule == AFFINE) store(zero + group, (Floats)to_ints(rules.zero_point_of(code, below)), lanes);
      if (is_eden) store(zero + group, (Floats)code, lanes);
      return code;
    });
  }

  void take_table() {
    const int64_t groups = job_.groups.count;
    if (rule_ == TWO_LEVEL) set_tensor_scale(job_.scales[2 * groups]);
    each_span<TILE>(groups, job_.threads, [&](int64_t first, int count) {
      store_codes(first, count, [&](int64_t group, int lanes) INLINE_LAMBDA {
        const Floats stored = load(job_.scales + group, lanes);
        const Words code = scale_bits() == 32 ? (Words)stored : (Words)to_ints(stored);
        store(up_ + group, rules_.up_of(code), lanes);
        store(down_ + group, rules_.down_of(code), lanes);
        store(zero_ + group, (Floats)to_ints(load(job_.scales + groups + group, lanes)), lanes);
        return code;
      });
    });
  }

  // EDEN: values are still scaled up as before, and scaled back by what is stored now.
  void correct(const void* source) const {
    const float* ratios = eden_ratios(job_, source, up_, zero_);
    each_span<TILE>(job_.groups.count, job_.threads, [&](int64_t first, int count) {
      Noise noise(job_.key, first, 23);
      store_codes(first, count, [&](int64_t group, int lanes) INLINE_LAMBDA {
        const Floats wanted = at_most(e4m3_value((Words)load(zero_ + group, lanes)) * load(ratios + group, lanes), splat(448.0f));
        const Floats e4m3 = round_to_e4m3(wanted, [&](Floats rest) INLINE_LAMBDA { return rest >= noise.next(); });
        store(down_ + group, e4m3 * rules_.tensor_scale, lanes);
        return e4m3_code(e4m3);
      });
    });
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
  float *const up_, *const down_, *const zero_;  // zero_ ends up holding int32s: zero points, or under EDEN the first codes
  ScaleRules rules_;
  uint8_t* packed_ = nullptr;
  bool by_tile_ = false;
};

}  // namespace
