// Shows a tensor of any `Layout` to a kernel as float32 tiles in logical order, without a copy of the whole.
#pragma once
#include <stdlib.h>

#include "dtypes.h"
#include "parallel.h"
#include "transpose.h"

namespace {

// Refers to a lambda, which must outlive it. One call a tile costs nothing, and what takes it is compiled once.
template <class... Arguments> class Callback {
 public:
  template <class Body> INLINE Callback(const Body& body)
      : body_(&body), call_([](const void* body, Arguments... arguments) { (*(const Body*)body)(arguments...); }) {}

  INLINE void operator()(Arguments... arguments) const { call_(body_, arguments...); }

 private:
  const void* body_;
  void (*call_)(const void*, Arguments...);
};

// (start, count, source, target). The two may be the same memory, and each is null if its tensor is.
typedef Callback<int64_t, int, const void*, void*> VisitWords;
typedef Callback<int64_t, int, const float*, float*> VisitTile;

// A band has enough rows to use all of each cache line that it touches, if those stay in the cache.
constexpr int64_t BAND_ROWS = 32, SHORTEST_BAND = 1 << 14, LONGEST_BAND = 1 << 18;

INLINE bool is_transposed(const Layout& layout) { return layout.rows > 1; }
INLINE bool is_plain(const Layout& layout) { return layout.dtype == FLOAT32 && !is_transposed(layout); }

INLINE void* value_at(const void* values, Dtype dtype, int64_t index) {
  return values ? (char*)values + index * bytes_of(dtype) : nullptr;
}

void walk_bands(const Layout& layout, int64_t first, int64_t end, const void* source, void* target, VisitWords visit) {
  const int64_t wanted = smaller(larger(BAND_ROWS * layout.columns, SHORTEST_BAND), LONGEST_BAND);
  int64_t length = ceil_div(smaller(wanted, end - first), TILE) * TILE;
  alignas(64) uint32_t spare[TILE];
  void* const memory = length > TILE ? malloc(length * bytes_of(layout.dtype) + 63) : nullptr;
  void* const band = memory ? (void*)((uintptr_t(memory) + 63) & -uintptr_t(64)) : spare;
  if (!memory) length = TILE;
  auto move = [&](const void* tensor, int64_t start, int64_t count, bool back) {
    if (layout.dtype == FLOAT32) move_band(layout, (uint32_t*)tensor, start, count, (uint32_t*)band, back);
    else move_band(layout, (uint16_t*)tensor, start, count, (uint16_t*)band, back);
  };
  for (int64_t start = first; start < end; start += length) {
    const int64_t count = smaller(length, end - start);
    if (source) move(source, start, count, false);
    for (int64_t at = 0; at < count; at += TILE) {
      void* words = value_at(band, layout.dtype, at);
      visit(start + at, int(smaller<int64_t>(TILE, count - at)), source ? words : nullptr, target ? words : nullptr);
    }
    if (target) move(target, start, count, true);
  }
  free(memory);
}

// Visits [first, end) on this thread, in the tensors' own dtype.
INLINE void walk_words(const Layout& layout, int64_t first, int64_t end, const void* source, void* target, VisitWords visit) {
  if (is_transposed(layout)) return walk_bands(layout, first, end, source, target, visit);
  for (int64_t start = first; start < end; start += TILE)
    visit(start, int(smaller<int64_t>(TILE, end - start)), value_at(source, layout.dtype, start), value_at(target, layout.dtype, start));
}

// The values as float32s: where they are, or else in `tile`.
INLINE const float* as_floats(const void* values, Dtype dtype, int count, float* tile) {
  if (dtype == FLOAT32) return (const float*)values;
  widen(values, dtype, count, tile);
  return tile;
}

// Stores a tile of results in 16 bits. It may change the tile.
void store_narrow(const Layout& layout, float* tile, int count, void* target) {
  const Floats least = splat(layout.least);
  if (layout.least > 0) transform(tile, tile, count, [=](Floats y) INLINE_LAMBDA { return y > 0.0f ? at_least(y, least) : y; });
  narrow(tile, count, layout.dtype, target);
}

void walk_tiles(const Layout& layout, int64_t first, int64_t end, const void* source, void* target, VisitTile visit) {
  if (is_plain(layout)) {
    for (int64_t start = first; start < end; start += TILE)
      visit(start, int(smaller<int64_t>(TILE, end - start)), (const float*)value_at(source, FLOAT32, start), (float*)value_at(target, FLOAT32, start));
    return;
  }
  walk_words(layout, first, end, source, target, [&](int64_t start, int count, const void* from, void* to) {
    if (layout.dtype == FLOAT32) return visit(start, count, (const float*)from, (float*)to);
    alignas(64) float tile[TILE];
    visit(start, count, from ? as_floats(from, layout.dtype, count, tile) : nullptr, to ? tile : nullptr);
    if (to) store_narrow(layout, tile, count, to);
  });
}

// Calls body(first, end) on each thread, for its share of `items`.
template <class Body> INLINE void each_share(const Work& work, int64_t items, Body body) {
  if (work.threads < 2 || work.count < PARALLEL_FROM) return body(0, items);
  const int64_t hands = smaller<int64_t>(work.threads, items);
  each_item(hands, work.count, int(hands), [&](int64_t hand) { body(items * hand / hands, items * (hand + 1) / hands); });
}

// Visits every tile. Source and target both have the work's layout.
void each_tile(const Work& work, const void* source, void* target, VisitTile visit) {
  each_share(work, ceil_div(work.count, TILE), [&](int64_t first, int64_t end) {
    walk_tiles(work.layout, first * TILE, smaller(end * TILE, work.count), source, target, visit);
  });
}

}  // namespace
