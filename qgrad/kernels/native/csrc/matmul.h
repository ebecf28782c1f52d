// Matrix products under a narrow accumulator. The twin of portable/matmul.py.
//
// Each sum is one long chain of dependent steps, so a whole patch of the result advances together.
#pragma once
#include "accumulator.h"
#include "parallel.h"

namespace {

constexpr int PATCH_ROWS = 8, PATCH_COLUMNS = 64;
constexpr uint64_t KEY_STRIDE = 0x9e3779b97f4a7c15u;

struct Patch {
  int64_t first;  // the index of its corner in the result
  int rows, columns;
};

typedef Doubles PatchRow[PATCH_COLUMNS / DOUBLE_LANES];

// Adds factors[row] * terms[row * row_stride] to each row of sums, as the step-th rounding of all.
template <class Accumulator>
__attribute__((noinline)) void add_step(const MatmulJob& job, const Accumulator accumulator, const Patch patch, int64_t step,
                                        const double* factors, const PatchRow* terms, int row_stride, PatchRow* sums) {
  const Noise corner(job.key + uint64_t(step) * KEY_STRIDE, patch.first, job.element.random_bits);
  const int vectors = 2 * int(ceil_div(patch.columns, LANES));
  // Two loops of short chains overlap better than one of long chains.
  for (int row = 0; row < patch.rows; ++row, terms += row_stride) {
    const Doubles factor = doubles(factors[row]);
    for (int at = 0; at < vectors; ++at) sums[row][at] = accumulator.add(sums[row][at], factor * (*terms)[at]);
  }
  for (int row = 0; row < patch.rows; ++row) {
    Noise noise = corner;
    noise.counter += uint32_t(row * job.columns);
    for (int at = 0; at < vectors; at += 2) {
      const Floats thresholds = Accumulator::IS_STOCHASTIC ? noise.next() : Floats{};
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half)
        sums[row][at + half] = accumulator.round(sums[row][at + half], half_of(thresholds, half));
    }
  }
}

// `a` points at the patch's first row, and `b` at its first column. add(step, factors, terms, row_stride, sums).
template <class Add> void multiply_patch(const MatmulJob& job, Patch patch, const double* a, const double* b, double* target, Add add) {
  PatchRow totals[PATCH_ROWS] = {}, sums[PATCH_ROWS], terms = {};
  double factors[PATCH_ROWS];
  const int64_t chunk = job.chunk ? job.chunk : job.depth;
  for (int64_t start = 0, step = 0; start < job.depth; start += chunk) {
    memset(sums, 0, sizeof sums);
    for (int64_t k = start; k < smaller(start + chunk, job.depth); ++k) {
      if (patch.columns == PATCH_COLUMNS) memcpy(terms, b + k * job.columns, sizeof terms);
      else memcpy(terms, b + k * job.columns, patch.columns * sizeof(double));
      for (int row = 0; row < patch.rows; ++row) factors[row] = a[row * job.depth + k];
      add(step++, factors, &terms, 0, job.chunk ? sums : totals);
    }
    for (double& factor : factors) factor = 1.0;
    if (job.chunk) add(step++, factors, sums, 1, totals);
  }
  for (int row = 0; row < patch.rows; ++row)
    for (int column = 0; column < patch.columns; ++column)
      target[patch.first + row * job.columns + column] = totals[row][column / DOUBLE_LANES][column % DOUBLE_LANES];
}

void matmul(const MatmulJob& job, const double* a, const double* b, double* target) {
  const int64_t bands = ceil_div(job.rows, PATCH_ROWS), strips = ceil_div(job.columns, PATCH_COLUMNS);
  const int64_t work = smaller(job.count, PARALLEL_FROM) * smaller(job.depth, PARALLEL_FROM);
  with_accumulator(job, [&](const auto accumulator) {
    // Bands come first, so that neighbours read the same strip of b; a short last strip must not idle a thread.
    each_item_in_turn(job.batches * strips * bands, work, job.threads, [&](int64_t item) {
      const int64_t batch = item / bands / strips, column = item / bands % strips * PATCH_COLUMNS;
      const int64_t row_in_batch = item % bands * PATCH_ROWS, row = batch * job.rows + row_in_batch;
      const Patch patch = {row * job.columns + column, int(smaller<int64_t>(PATCH_ROWS, job.rows - row_in_batch)),
                           int(smaller<int64_t>(PATCH_COLUMNS, job.columns - column))};
      multiply_patch(job, patch, a + row * job.depth, b + batch * job.depth * job.columns + column, target,
                     [&](auto... step) { add_step(job, accumulator, patch, step...); });
    });
  });
}

}  // namespace
