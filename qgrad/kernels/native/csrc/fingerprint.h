// The twin of portable/fingerprint.py, which explains it.
#pragma once
#include "interface.h"
#include "parallel.h"
#include "random.h"

namespace {
using namespace qgrad;

void fingerprint(const Work& work, const uint32_t* words, uint64_t* result) {
  *result = 0;
  each_span<8 * TILE>(work.count, work.threads, [&](int64_t start, int count) {
    const Noise noise(work.key, start, 1);
    const uint32_t first = noise.counter[0], salt = noise.salt;
    uint64_t sum = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t bits = hash(first + uint32_t(i), salt);
      sum += uint64_t(scramble(words[start + i] + bits, 0)) * (bits | 1);
    }
    __atomic_fetch_add(result, sum, __ATOMIC_RELAXED);
  });
}

}  // namespace
