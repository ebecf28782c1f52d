// Moves 16-bit or 32-bit words between their order in a transposed tensor and their logical order.
#pragma once
#include "interface.h"
#include "simd.h"

namespace {
using namespace qgrad;

// A square with rows of 16 bytes. Interleaving its upper half with its lower, once for each bit of the side, turns it.
template <class T> INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int SIDE = 16 / sizeof(T);
#if defined(__SSE2__)
  __m128i rows[SIDE], mixed[SIDE];
#pragma GCC unroll 8
  for (int i = 0; i < SIDE; ++i) rows[i] = _mm_loadu_si128((const __m128i*)(from + i * from_stride));
#pragma GCC unroll 3
  for (int bit = 1; bit < SIDE; bit *= 2) {
#pragma GCC unroll 4
    for (int i = 0; i < SIDE / 2; ++i) {
      const __m128i a = rows[i], b = rows[i + SIDE / 2];
      mixed[2 * i] = SIDE == 4 ? _mm_unpacklo_epi32(a, b) : _mm_unpacklo_epi16(a, b);
      mixed[2 * i + 1] = SIDE == 4 ? _mm_unpackhi_epi32(a, b) : _mm_unpackhi_epi16(a, b);
    }
#pragma GCC unroll 8
    for (int i = 0; i < SIDE; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < SIDE; ++i) _mm_storeu_si128((__m128i*)(to + i * to_stride), rows[i]);
#else
  for (int i = 0; i < SIDE; ++i)
    for (int j = 0; j < SIDE; ++j) memcpy(to + j * to_stride + i, from + i * from_stride + j, sizeof(T));
#endif
}

// to[j][i] = from[i][j]. The last square of a side overlaps its neighbour.
template <class T> __attribute__((noinline)) void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t height, int64_t width) {
  constexpr int64_t SIDE = 16 / sizeof(T), LINE = 64 / sizeof(T);
  if (smaller(height, width) < SIDE) {
    const bool is_tall = height > width;  // the longer side goes innermost
    const int64_t from_step = is_tall ? from_stride : 1, to_step = is_tall ? 1 : to_stride;
    for (int64_t line = smaller(height, width); line--; from += is_tall ? 1 : from_stride, to += is_tall ? to_stride : 1)
      for (int64_t at = 0; at < larger(height, width); ++at) memcpy(to + at * to_step, from + at * from_step, sizeof(T));
    return;
  }
  for (int64_t top = 0; top < height; top += LINE)  // so that each line of the target is written in one go
    for (int64_t left = 0; left < width; left += SIDE)
      for (int64_t row = top; row < smaller(top + LINE, height); row += SIDE) {
        const int64_t i = smaller(row, height - SIDE), j = smaller(left, width - SIDE);
        transpose_square(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
      }
}

// Copies the `count` values from the logical index `start` on: out of the tensor into `band`, or back.
template <class T> void move_band(const Layout& layout, T* tensor, int64_t start, int64_t count, T* band, bool back) {
  const int64_t rows = layout.rows, columns = layout.columns;
  while (count) {  // a part of a row, or whole rows of one matrix
    const int64_t line = start / columns, row = line % rows, column = start % columns;
    const int64_t width = smaller(columns - column, count), height = width < columns ? 1 : smaller(rows - row, count / columns);
    T* corner = tensor + (line - row) * columns + column * rows + row;
    if (back) transpose<T>(band, columns, corner, rows, height, width);
    else transpose<T>(corner, rows, band, columns, width, height);
    start += height * width, band += height * width, count -= height * width;
  }
}

}  // namespace
