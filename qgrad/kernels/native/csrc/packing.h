// Bit packing of up to a tile of codes: the first code takes the lowest bits of the first byte.
#pragma once
#include "interface.h"
#include "simd.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the packed format is read as little-endian words");

namespace {
using namespace qgrad;

typedef uint32_t __attribute__((may_alias)) Code;  // tiles hold floats and codes in turn
typedef uint16_t __attribute__((may_alias, aligned(1))) TwoBytes;
typedef uint64_t __attribute__((may_alias, aligned(1))) EightBytes;

constexpr uint64_t EVEN_BYTES = 0x00ff00ff00ff00ffu, EVEN_PAIRS = 0x0000ffff0000ffffu;

// Only the low `bits` of each code count.
void pack(const Code* __restrict codes, int count, int bits, uint8_t* __restrict packed) {
  const uint32_t mask = ~0u >> (32 - bits);
  if (bits == 8) {
    for (int i = 0; i < count; ++i) packed[i] = uint8_t(codes[i]);
  } else if (bits == 16) {
    for (int i = 0; i < count; ++i) ((TwoBytes*)packed)[i] = uint16_t(codes[i]);
  } else if (bits == 32) {
    memcpy(packed, codes, 4 * count);
  } else if (bits == 4) {
    const EightBytes* pairs = (const EightBytes*)codes;
    for (int i = 0; i < count / 2; ++i) packed[i] = uint8_t((pairs[i] & 15) | (pairs[i] >> 28 & 0xf0));
    if (count % 2) packed[count / 2] = codes[count - 1] & 15;
  } else if (bits < 8) {
    // Eight codes, one to a byte, close ranks in three steps and then fill `bits` bytes.
    alignas(64) uint8_t bytes[TILE + 8], closed[TILE + 8];
    for (int i = 0; i < count; ++i) bytes[i] = uint8_t(codes[i] & mask);
    memset(bytes + count, 0, 8);
    EightBytes* words = (EightBytes*)bytes;
    const int word_count = (count + 7) / 8;
    for (int i = 0; i < word_count; ++i) {
      uint64_t word = words[i];
      word = (word & EVEN_BYTES) | (word >> 8 & EVEN_BYTES) << bits;
      word = (word & EVEN_PAIRS) | (word >> 16 & EVEN_PAIRS) << 2 * bits;
      words[i] = (word & 0xffffffffu) | word >> 32 << 4 * bits;
    }
    for (int i = 0; i < word_count; ++i) *(EightBytes*)(closed + i * bits) = words[i];
    memcpy(packed, closed, packed_bytes(count, bits));
  } else {
    uint64_t held = 0;
    int held_bits = 0;
    for (int i = 0; i < count; ++i) {
      held |= uint64_t(codes[i] & mask) << held_bits;
      if ((held_bits += bits) >= 32) {
        memcpy(packed, &held, 4);
        packed += 4, held >>= 32, held_bits -= 32;
      }
    }
    memcpy(packed, &held, (held_bits + 7) / 8);
  }
}

void unpack(const uint8_t* __restrict packed, int count, int bits, Code* __restrict codes) {
  if (bits == 8) {
    for (int i = 0; i < count; ++i) codes[i] = packed[i];
  } else if (bits == 16) {
    for (int i = 0; i < count; ++i) codes[i] = ((const TwoBytes*)packed)[i];
  } else if (bits == 32) {
    memcpy(codes, packed, 4 * count);
  } else if (bits == 4) {
    EightBytes* pairs = (EightBytes*)codes;
    for (int i = 0; i < count / 2; ++i) pairs[i] = (uint64_t(packed[i]) | uint64_t(packed[i]) << 28) & 0xf0000000fu;
    if (count % 2) codes[count - 1] = packed[count / 2] & 15;
  } else {
    alignas(64) uint8_t padded[4 * TILE + 8];  // whole words are read, so not from the caller's buffer
    const int64_t length = packed_bytes(count, bits);
    memcpy(padded, packed, length);
    memset(padded + length, 0, 8);
    const uint64_t mask = (uint64_t(1) << bits) - 1;
    if (bits > 8) {
      for (int i = 0; i < count; ++i) codes[i] = *(const EightBytes*)(padded + i * bits / 8) >> (i * bits % 8) & mask;
      return;
    }
    alignas(64) uint8_t bytes[TILE];
    EightBytes* words = (EightBytes*)bytes;
    const int word_count = (count + 7) / 8;
    const uint64_t four = (uint64_t(1) << 4 * bits) - 1, two = ((uint64_t(1) << 2 * bits) - 1) * 0x100000001u;
    const uint64_t one = mask * 0x0001000100010001u;
    for (int i = 0; i < word_count; ++i) words[i] = *(const EightBytes*)(padded + i * bits);
    for (int i = 0; i < word_count; ++i) {
      uint64_t word = words[i];
      word = (word & four) | (word >> 4 * bits & four) << 32;
      word = (word & two) | (word >> 2 * bits & two) << 16;
      words[i] = (word & one) | (word >> bits & one) << 8;
    }
    for (int i = 0; i < count; ++i) codes[i] = bytes[i];
  }
}

}  // namespace
