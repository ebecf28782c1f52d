// SmaQ's packed bytes. A first pass counts each tile's outliers and escapes, which tells it where its own go.
#pragma once
#include "lanes.h"
#include "packing.h"
#include "smaq.h"

namespace {

constexpr int MOST_FURTHER_BYTES = 3 * TILE;

// Turns the counts in places[1...] into those before each tile, and of all tiles.
void add_up(SmaqPlace* places, int64_t count) {
  places[0] = {};
  for (int64_t tile = 1; tile <= ceil_div(count, TILE); ++tile)
    places[tile].outliers += places[tile - 1].outliers, places[tile].escapes += places[tile - 1].escapes;
}

void smaq_count_values(const SmaqJob& shared, const void* source, SmaqPlace* places) {
  each_tile(shared, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    const SmaqJob job = shared;
    const float reach = smaq_reach(job.smaq);
    Ints outliers = {}, escapes = {};
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
      const Floats size = magnitude((load(values + at, lanes) - job.mean) / job.deviation);
      const Ints real = (Ints)lane_numbers() < lanes, coded = size <= reach;
      outliers -= real & coded & (size > job.smaq.main_threshold);
      escapes -= real & ~coded;
    });
    places[start / TILE + 1] = {lane_sum(outliers), lane_sum(escapes)};
  });
  add_up(places, shared.count);
}

void smaq_count_codes(const SmaqJob& job, const uint8_t* packed, SmaqPlace* places) {
  each_span<TILE>(job.count, job.threads, [&](int64_t start, int count) {
    alignas(64) Code codes[TILE];
    unpack(packed + HEADER_BYTES + start / 8 * job.main_bits, count, job.main_bits, codes);
    Ints outliers = {}, escapes = {};
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
      const Ints code = (Ints)load(codes + at, lanes);
      outliers += code & 1, escapes -= code == SMAQ_ESCAPE;
    });
    places[start / TILE + 1] = {lane_sum(outliers), lane_sum(escapes)};
  });
  add_up(places, job.count);
}

// Packs codes from the `first`-th place of a zeroed stream on. Its first and last byte may be another thread's too.
void pack_at(const Code* codes, int count, int bits, int64_t first, uint8_t* stream) {
  if (!count || !bits) return;
  uint8_t bytes[MOST_FURTHER_BYTES + 2];
  const int shift = int(first * bits % 8), last = (shift + count * bits - 1) / 8;
  uint8_t* target = stream + first * bits / 8;
  bytes[0] = bytes[last + 1] = 0;
  pack(codes, count, bits, bytes + 1);
  auto shifted = [&](int at) INLINE_LAMBDA { return uint8_t((bytes[at + 1] << 8 | bytes[at]) >> (8 - shift)); };
  for (int at = 1; at < last; ++at) target[at] = shifted(at);
  __atomic_fetch_or(target, shifted(0), __ATOMIC_RELAXED);
  __atomic_fetch_or(target + last, shifted(last), __ATOMIC_RELAXED);
}

void unpack_at(const uint8_t* stream, int64_t first, int count, int bits, Code* codes) {
  if (!count || !bits) return (void)memset(codes, 0, 4 * count);
  uint8_t bytes[MOST_FURTHER_BYTES + 1];
  const int shift = int(first * bits % 8), last = (shift + count * bits - 1) / 8;
  const uint8_t* source = stream + first * bits / 8;
  for (int at = 0; at < last; ++at) bytes[at] = uint8_t((source[at + 1] << 8 | source[at]) >> shift);
  bytes[last] = source[last] >> shift;
  unpack(bytes, count, bits, codes);
}

void smaq_encode(const SmaqJob& job, const void* source, const SmaqPlace* places, uint8_t* packed) {
  const SmaqSections at = smaq_sections(job, places);
  const float header[2] = {job.mean, job.deviation};
  memcpy(packed, header, HEADER_BYTES);
  memset(packed + at.further, 0, at.escapes - at.further);
  each_tile(job, source, nullptr, [&](int64_t start, int count, const float* values, float*) {
    alignas(64) float codes[TILE], further[TILE + LANES], escapes[TILE + LANES];
    const int bits = job.main_bits;
    const Floats lowest = smaq_lowest(job.smaq);
    smaq_codes(job, start, count, values, codes);
    pack((const Code*)codes, count, bits, packed + HEADER_BYTES + start / 8 * bits);
    float *further_end = further, *escapes_end = escapes;
    each_vector(count, [&](int64_t at, int lanes) INLINE_LAMBDA {
      const Words code = (Words)load(codes + at, lanes);
      append_chosen((Floats)(code >> bits), (Ints)(code << 31), further_end);
      append_chosen(at_least(load(values + at, lanes), lowest), code == SMAQ_ESCAPE, escapes_end);
    });
    const SmaqPlace first = places[start / TILE], end = places[start / TILE + 1];
    pack_at((const Code*)further, int(end.outliers - first.outliers), job.further_bits, first.outliers, packed + at.further);
    memcpy(packed + at.escapes + 4 * first.escapes, escapes, 4 * (end.escapes - first.escapes));
  });
}

void smaq_decode(const SmaqJob& shared, const uint8_t* packed, const SmaqPlace* places, void* target) {
  const SmaqSections at = smaq_sections(shared, places);
  each_tile(shared, nullptr, target, [&](int64_t start, int count, const float*, float* values) {
    const SmaqJob job = shared;
    alignas(64) float codes[TILE], further[TILE + LANES], escapes[TILE + LANES];
    const SmaqPlace first = places[start / TILE], end = places[start / TILE + 1];
    unpack(packed + HEADER_BYTES + start / 8 * job.main_bits, count, job.main_bits, (Code*)codes);
    unpack_at(packed + at.further, first.outliers, int(end.outliers - first.outliers), job.further_bits, (Code*)further);
    memcpy(escapes, packed + at.escapes + 4 * first.escapes, 4 * (end.escapes - first.escapes));
    const float *next_further = further, *next_escape = escapes;
    transform(codes, values, count, [&](Floats word) INLINE_LAMBDA {
      const Ints main = (Ints)word, outlier = (Ints)((Words)main << 31) >> 31, escaped = main == SMAQ_ESCAPE;
      const Ints code = main | ((Ints)((Words)take_chosen(outlier, next_further) << job.main_bits) & outlier);
      const Floats size = smaq_size(job.smaq, outlier, to_floats(code >> 2));
      const Floats whole = take_chosen(escaped, next_escape);
      return escaped ? whole : smaq_value(job, with_sign_of(size, (Floats)((Words)code << 30)));
    });
  });
}

}  // namespace
