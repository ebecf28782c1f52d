// The kernels of element codecs. A tile passes through the stages (scale, round, pack) while it is in the L1
// cache, so memory is crossed once, and the round trip and the packed form share their arithmetic.
#pragma once
#include "any_format.h"
#include "scales.h"
#include "tapered.h"

namespace {

// What the element format is to round: the tile scaled, and brought within what its group can hold.
const float* prepare_tile(const Job& job, const Scales& scales, const float* source, int64_t start, int count, float* tile) {
  const float* values = scales.scale_tile(source, start, count, tile);
  if (job.element.positive_floor > 0) {
    const Floats floor = splat(job.element.positive_floor);
    each_vector(count, [=](int64_t at, int lanes) INLINE_LAMBDA {
      const Floats scaled = load(values + at, lanes);
      store(tile + at, load(source + at, lanes) > 0.0f ? at_least(scaled, floor) : scaled, lanes);
    });
    values = tile;
  }
  const Floats high = splat(job.element.high);
  scales.with_zero_points(tile, start, count, [=](Floats x, Ints zero) INLINE_LAMBDA {
    return clamp(x, -to_floats(zero), high - to_floats(zero));
  });
  return values;
}

// Calls walk(convert), for it to send every tile through `convert`: to values, or to codes in a whole tile's room.
// Returns whether some value had no code.
template <bool TO_CODES> bool convert_all(const Job& job, const Scales& scales, Callback<VisitTile> walk) {
  const bool is_scaled = job.element.scale_rule != UNSCALED;
  bool lost = false;
  auto each_tile = [&](auto convert_tile) {
    walk([&](int64_t start, int count, const float* source, float* target) {
      alignas(64) float own[TO_CODES ? 1 : TILE];
      float* tile = TO_CODES ? target : own;
      scales.reach_tile(source, start, count);
      const Flow flow = {source, target, count};
      if (convert_tile(flow, start, tile, Noise(job.key, job.start + start, job.element.random_bits)))
        __atomic_store_n(&lost, true, __ATOMIC_RELAXED);
    });
  };
  with_mode(job.element.rounding, [&](auto mode) {
    constexpr Rounding MODE = decltype(mode)::value;
    auto in_stages = [&](const auto& format) {
      each_tile([&](Flow flow, int64_t start, float* tile, Noise noise) {
        const float* values = prepare_tile(job, scales, flow.source, start, flow.count, tile);
        const bool lost = convert_in_stages<TO_CODES, MODE>(format, Flow{values, is_scaled ? tile : flow.target, flow.count}, noise);
        if (TO_CODES)
          scales.with_zero_points(tile, start, flow.count, [](Floats code, Ints zero) INLINE_LAMBDA { return (Words)code + (Words)zero; });
        else if (is_scaled)
          scales.unscale_tile(tile, start, flow.count, flow.target);
        return lost;
      });
    };
    if constexpr (MODE == NEAREST || MODE == STOCHASTIC) {  // the modes that training spends its time in
      auto in_one_loop = [&](const auto& format) {
        each_tile([&](Flow flow, int64_t start, float*, Noise noise) {
          return convert<TO_CODES, MODE>(format, scales.scaling_flow<TO_CODES>(flow, start), noise);
        });
      };
      const Kind kind = job.element.kind;
      const bool is_tapered = kind == TABLE && job.element.zero_code >= 0;
      if (scales.can_flow()) {
        if (kind == GRID && Grid(job).is_usual()) return in_one_loop(Grid(job));
        if (kind == FLOAT && Minifloat(job).is_usual()) return in_one_loop(Minifloat(job));
        if (is_tapered) return in_one_loop(Tapered(job));
        if constexpr (MODE == NEAREST)
          if (kind == TABLE && job.element.bits == 1) return in_one_loop(Pair(job));
      }
      if (is_tapered) return in_stages(Tapered(job));
    }
    if constexpr (MODE == CEIL)  // the mask of a ReLU
      if (job.element.kind == TABLE && job.element.bits == 1) return in_stages(Pair(job));
    with_format(job, in_stages);
  });
  return lost;
}

void round_values(const Job& job, const void* source, void* target) {
  Scales scales(job);
  scales.derive(source, nullptr);
  convert_all<false>(job, scales, [&](VisitTile convert) { each_tile(job, source, target, convert); });
}

// Tells which values are out of range, once their tile is `scaled`.
struct Range {
  Floats low, high;

  explicit Range(const Element& element) : low(splat(element.clip_low)), high(splat(element.clip_high)) {}

  static const float* scaled(const Scales& scales, const float* source, int64_t start, int count, float* tile) {
    const float* values = scales.scale_tile(source, start, count, tile);
    scales.with_zero_points(tile, start, count, [](Floats x, Ints zero) INLINE_LAMBDA { return x + to_floats(zero); });
    return values;
  }

  INLINE Ints excludes(Floats x) const { return (x < low) | (x > high); }
};

// The mask is contiguous, whatever the layout.
void find_clipped(const Job& job, const void* source, uint8_t* mask) {
  Scales scales(job);
  scales.derive(source, nullptr);
  each_tile(job, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    alignas(64) float tile[TILE];
    const Range range(job.element);
    scales.reach_tile(values, start, count);
    transform(Range::scaled(scales, values, start, count, tile), tile, count, [=](Floats x) INLINE_LAMBDA { return range.excludes(x) & 1; });
    pack((const Code*)tile, count, 8, mask + start);
  });
}

bool encode(const Job& job, const void* source, uint8_t* packed) {
  Scales scales(job);
  scales.derive(source, packed);
  uint8_t* codes = job.codes ? job.codes : packed + sections_of(job).codes;
  const int bits = job.element.bits;
  const bool lost = convert_all<true>(job, scales, [&](VisitTile convert) {
    each_tile(job, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
      alignas(64) float tile[TILE];
      convert(start, count, values, tile);
      pack((const Code*)tile, count, bits, codes + start / 8 * bits);
    });
  });
  scales.store_zero_points();
  return lost;
}

void decode(const Job& job, const uint8_t* packed, void* target) {
  Scales scales(job);
  scales.load_from(packed);
  const uint8_t* codes = job.codes ? job.codes : packed + sections_of(job).codes;
  const int bits = job.element.bits;
  const bool is_scaled = job.element.scale_rule != UNSCALED;
  with_format(job, [&](const auto& format) {
    each_tile(job, nullptr, target, [&](int64_t start, int count, const float*, float* values) {
      alignas(64) float tile[TILE];
      if (GATHERS_SLOWLY && job.element.kind == TABLE && bits == 8 && is_scaled) {
        if (scales.can_flow() && decode_by_lines(job, codes + start, scales.unscaling_flow(Flow{tile, values, count}, start))) return;
        Table(job).decode_bytes(codes + start, count, tile);
        return scales.unscale_tile(tile, start, count, values);
      }
      unpack(codes + start / 8 * bits, count, bits, (Code*)tile);
      scales.with_zero_points(tile, start, count, [](Floats code, Ints zero) INLINE_LAMBDA { return (Ints)code - zero; });
      const Flow flow = {tile, values, count};
      if (!is_scaled) return format.decode(flow);
      if (scales.can_flow()) return format.decode(scales.unscaling_flow(flow, start));
      format.decode(Flow{tile, tile, count});
      scales.unscale_tile(tile, start, count, flow.target);
    });
  });
}

void find_scales(const Job& job, const void* source, uint8_t* header) {
  Scales scales(job);
  scales.derive_all(source, header);
  scales.store_zero_points();
}

void pack_codes(const Work& work, int bits, const uint32_t* codes, uint8_t* packed) {
  each_span<TILE>(work.count, work.threads, [&](int64_t start, int count) {
    pack(codes + start, count, bits, packed + start / 8 * bits);
  });
}

void unpack_codes(const Work& work, int bits, const uint8_t* packed, uint32_t* codes) {
  each_span<TILE>(work.count, work.threads, [&](int64_t start, int count) {
    unpack(packed + start / 8 * bits, count, bits, codes + start);
  });
}

}  // namespace
