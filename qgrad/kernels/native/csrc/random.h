// Counter-based random bits; the twin of kernels/random.py, which explains them.
#pragma once
#include "simd.h"

namespace {

template <class T> INLINE T hash(T x, uint32_t salt) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  return (x ^ (x >> 15) ^ salt) * 0x735a2d97u;
}

INLINE uint32_t scramble(uint32_t x, uint32_t salt) {
  x = hash(x, salt);
  return x ^ (x >> 15);
}

// The thresholds of consecutive elements from `start` on. A span must not cross a multiple of 2^32.
struct Noise {
  Words counter;
  uint32_t salt, mask;
  float bias;

  INLINE Noise(uint64_t key, int64_t start, int random_bits) {
    const uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
    const uint32_t offset = scramble(low ^ 0x9e3779b9u, scramble(high, 0x85ebca6bu));
    salt = scramble(high ^ offset, 0xc2b2ae35u) + uint32_t(start >> 32) * 0x27d4eb2fu;
    counter = lane_numbers() + (offset + uint32_t(start));
    mask = ~0u << (23 - random_bits);
    bias = 1.0f - 0.5f / float(1 << random_bits);
  }

  INLINE Floats next() {
    const Words fraction = (hash(counter, salt) >> 9) & mask;
    counter += LANES;
    return (Floats)(fraction | 0x3f800000u) - bias;
  }
};

}  // namespace
