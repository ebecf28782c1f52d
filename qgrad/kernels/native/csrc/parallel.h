// Shares work out over OpenMP threads. With torch loaded first, they are torch's own pool.
#pragma once
#include "simd.h"

namespace {

// Under this many values, waking a second thread costs more than it saves.
constexpr int64_t PARALLEL_FROM = 32768;

// Calls body(item) for each of `items`, which hold `values` values between them.
template <class Body> void each_item(int64_t items, int64_t values, int threads, Body body) {
  if (threads < 2 || values < PARALLEL_FROM) {
    for (int64_t item = 0; item < items; ++item) body(item);
    return;
  }
#if defined(_OPENMP)
#pragma omp parallel for schedule(static) num_threads(threads)
#endif
  for (int64_t item = 0; item < items; ++item) body(item);
}

// The same for long items of unequal cost, which the threads take in turn.
template <class Body> void each_item_in_turn(int64_t items, int64_t values, int threads, Body body) {
  const int64_t hands = larger(threads, 1);
  each_item(hands, values, threads, [&](int64_t hand) {
    for (int64_t item = hand; item < items; item += hands) body(item);
  });
}

// Calls body(start, length) over [0, count) in spans of SPAN, a power of two.
template <int SPAN, class Body> void each_span(int64_t count, int threads, Body body) {
  each_item(ceil_div(count, SPAN), count, threads,
            [&](int64_t span) { body(span * SPAN, int(smaller<int64_t>(SPAN, count - span * SPAN))); });
}

}  // namespace
