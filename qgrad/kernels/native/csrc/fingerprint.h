// The twin of portable/fingerprint.py, which explains it.
#pragma once
#include "random.h"
#include "tiles.h"

namespace {
using namespace qgrad;

// A 16-bit word counts with its sign extended.
template <class Word> uint64_t fingerprint_of(const Word* words, int count, const Noise noise) {
  const uint32_t first = noise.counter[0], salt = noise.salt;
  uint64_t sum = 0;
  for (int i = 0; i < count; ++i) {
    const uint32_t bits = hash(first + uint32_t(i), salt);
    sum += uint64_t(scramble(uint32_t(words[i]) + bits, 0)) * (bits | 1);
  }
  return sum;
}

void fingerprint(const Work& work, const void* words, uint64_t* result) {
  *result = 0;
  each_share(work, ceil_div(work.count, TILE), [&](int64_t first, int64_t end) {
    uint64_t sum = 0;
    auto add = [&](int64_t start, int count, const void* some, void*) {
      const Noise noise(work.key, start, 1);
      sum += work.layout.dtype == FLOAT32 ? fingerprint_of((const int32_t*)some, count, noise) : fingerprint_of((const int16_t*)some, count, noise);
    };
    walk_words(work.layout, first * TILE, smaller(end * TILE, work.count), words, nullptr, add);
    __atomic_fetch_add(result, sum, __ATOMIC_RELAXED);
  });
}

}  // namespace
