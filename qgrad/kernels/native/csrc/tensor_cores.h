// The sums of a named card's tensor cores. The twin of portable/products/tensor_cores.py.
//
// Each factor is split into a significand and an exponent, so that no product leaves float32's range.
#pragma once
#include "interface.h"
#include "parallel.h"

namespace {
using namespace qgrad;

constexpr int CORE_ROWS = LANES == 16 ? 8 : 4;  // of a patch, which is one vector wide
constexpr int EXPONENT_OF_ZERO = -400;

struct Parts {
  Floats significand;  // under 2, or not finite
  Ints exponent;
};

INLINE Ints larger_of(Ints a, Ints b) { return a > b ? a : b; }
INLINE Floats two_to(Ints exponent) { return (Floats)((Words)(exponent + 127) << 23); }
INLINE Ints is_finite_float(Floats x) { return ((Words)x & EXPONENT_BITS) != EXPONENT_BITS; }

INLINE Parts split(Floats x, int least) {
  const Ints exponent = larger_of((Ints)(((Words)x & EXPONENT_BITS) >> 23) - 127, least - Ints{}), half = exponent >> 1;
  return {x * two_to(-half) * two_to(half - exponent), x == 0.0f ? EXPONENT_OF_ZERO - Ints{} : exponent};
}

// A term in whole units. `shift` is its exponent over the unit's, with float32's bias.
INLINE Ints truncated(Floats significand, Ints shift) {
  return to_ints(significand * (Floats)((Words)larger_of(shift, 100 - Ints{}) << 23));
}

// (products + running) * 2^unit, truncated. Each of the two fits an int32, but their sum may need one bit more.
INLINE Floats block_sum(Ints products, Ints running, Ints unit, int result_bits) {
  const Ints sum = (Ints)((Words)products + (Words)running), is_negative = (sum ^ ((products ^ sum) & (running ^ sum))) >> 31;
  Words size = (Words)(sum ^ is_negative) - (Words)is_negative;
  if (__builtin_expect(any_equal(to_floats(unit < -149), -1.0f), 0)) {  // bits under float32's last are lost
    const Ints lost = larger_of(-149 - unit, Ints{});
    size = lost < 32 ? size >> (Words)(lost & 31) : Words{};
    unit += lost;
  }
  size &= ~(size >> 24);  // without the first bit that the conversion drops, it rounds down
  const Floats whole = (Floats)((Words)__builtin_convertvector(size, Floats) & -(1u << (23 - result_bits)));
  const Floats result = whole * two_to(unit >> 1) * two_to(unit - (unit >> 1));
  return (Floats)((Words)result | ((Words)is_negative & SIGN_BIT)) + 0.0f;
}

// The rows of `a` and the strip of `b` that a patch multiplies: significands, and exponents at the same places.
struct Factors {
  const float *a[CORE_ROWS], *b;
  const int32_t *a_exponents[CORE_ROWS], *b_exponents;
};

template <bool ALL_FINITE>
INLINE void add_block(const CardJob& job, const Factors& factors, int64_t start, int64_t stop, Floats* running) {
  Ints base[CORE_ROWS], sums[CORE_ROWS] = {};
  Floats wild[CORE_ROWS];  // finite unless the result is not, which it then is
  Parts own[CORE_ROWS];
#pragma GCC unroll 8
  for (int row = 0; row < CORE_ROWS; ++row) own[row] = split(wild[row] = running[row], -126), base[row] = own[row].exponent;
  for (int64_t k = start; k < stop; ++k) {
    const Ints exponents = (Ints)load(factors.b_exponents + k * LANES);
#pragma GCC unroll 8
    for (int row = 0; row < CORE_ROWS; ++row) base[row] = larger_of(base[row], exponents + factors.a_exponents[row][k]);
  }
#pragma GCC unroll 8
  for (int row = 0; row < CORE_ROWS; ++row) base[row] -= job.fraction_bits + 127;
  for (int64_t k = start; k < stop; ++k) {
    const Ints exponents = (Ints)load(factors.b_exponents + k * LANES);
    const Floats significands = load(factors.b + k * LANES);
#pragma GCC unroll 8
    for (int row = 0; row < CORE_ROWS; ++row) {
      Floats product = significands * factors.a[row][k];
      if (!ALL_FINITE) wild[row] += product, product = is_finite_float(product) ? product : 0.0f;
      sums[row] += truncated(product, exponents + factors.a_exponents[row][k] - base[row]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < CORE_ROWS; ++row) {
    const Ints is_finite = is_finite_float(wild[row]);
    const Ints last = truncated(is_finite ? own[row].significand : 0.0f, own[row].exponent - base[row]);
    running[row] = is_finite ? block_sum(sums[row], last, base[row] + 127, job.result_bits) : wild[row];
  }
}

template <bool ALL_FINITE>
__attribute__((noinline)) void add_span(const CardJob& job, const Factors& factors, int64_t start, int64_t stop, Floats* running) {
  for (; start < stop; start += job.block) add_block<ALL_FINITE>(job, factors, start, smaller(start + job.block, stop), running);
}

// Splits `a` as it lies, and `b` into strips of one vector's width. Returns whether all their values are finite.
bool split_factors(const CardJob& job, const float* a, const float* b, float* of_a, float* of_b, int64_t b_count) {
  const int64_t a_count = job.batches * job.rows * job.depth, strips = ceil_div(job.columns, LANES);
  bool all_finite = true;
  auto keep = [&](Floats x, int least, float* target, int64_t count, int lanes) INLINE_LAMBDA {
    const Parts parts = split(x, least);
    store(target, parts.significand, lanes), store(target + count, (Floats)parts.exponent, lanes);
    if (any_equal(to_floats(is_finite_float(x)), 0.0f)) __atomic_store_n(&all_finite, false, __ATOMIC_RELAXED);
  };
  each_span<TILE>(a_count, job.threads, [&](int64_t start, int length) {
    each_vector(length, [&](int64_t at, int lanes) INLINE_LAMBDA {
      keep(load(a + start + at, lanes), job.a_least, of_a + start + at, a_count, lanes);
    });
  });
  each_item(job.batches * strips, b_count, job.threads, [&](int64_t strip) {
    const int64_t column = strip % strips * LANES;
    const float* source = b + strip / strips * job.depth * job.columns + column;
    for (int64_t k = 0; k < job.depth; ++k) {
      const Floats x = load(source + k * job.columns, int(smaller<int64_t>(LANES, job.columns - column)));
      keep(x, job.b_least, of_b + (strip * job.depth + k) * LANES, b_count, LANES);
    }
  });
  return all_finite;
}

// `target` holds the addends, and gets the sums.
void card_matmul(const CardJob& job, const float* a, const float* b, float* scratch, float* target) {
  const int64_t bands = ceil_div(job.rows, CORE_ROWS), strips = ceil_div(job.columns, LANES), spans = ceil_div(job.depth, CORE_SPAN);
  const int64_t a_count = job.batches * job.rows * job.depth, b_count = job.batches * strips * LANES * job.depth;
  float *of_a = scratch, *of_b = scratch + 2 * a_count;
  const auto add = split_factors(job, a, b, of_a, of_b, b_count) ? add_span<true> : add_span<false>;
  const int64_t work = smaller(job.count, PARALLEL_FROM) * smaller(job.depth, PARALLEL_FROM);
  each_item(job.batches * bands * strips, work, job.threads, [&](int64_t item) {
    const int64_t batch = item / bands / strips, strip = item / bands % strips, first = item % bands * CORE_ROWS;
    const int lanes = int(smaller<int64_t>(LANES, job.columns - strip * LANES));
    Factors factors;
    factors.b = of_b + (batch * strips + strip) * job.depth * LANES, factors.b_exponents = (const int32_t*)factors.b + b_count;
    Floats totals[CORE_ROWS];
    int64_t rows[CORE_ROWS];  // a short last band forms its last row several times
    for (int at = 0; at < CORE_ROWS; ++at) {
      rows[at] = batch * job.rows + smaller(first + at, job.rows - 1);
      factors.a[at] = of_a + rows[at] * job.depth, factors.a_exponents[at] = (const int32_t*)factors.a[at] + a_count;
      totals[at] = load(target + rows[at] * job.columns + strip * LANES, lanes);
    }
    if (!job.promotes) add(job, factors, 0, job.depth, totals);
    for (int64_t span = 0; job.promotes && span < spans; ++span) {
      Floats partial[CORE_ROWS] = {};
      add(job, factors, span * CORE_SPAN, smaller((span + 1) * CORE_SPAN, job.depth), partial);
      for (int at = 0; at < CORE_ROWS; ++at) {
        if (job.a_scales)
          partial[at] *= job.a_scales[rows[at] * spans + span] * load(job.b_scales + (batch * spans + span) * job.columns + strip * LANES, lanes);
        totals[at] += partial[at];
      }
    }
    for (int at = 0; at < CORE_ROWS; ++at) store(target + rows[at] * job.columns + strip * LANES, totals[at], lanes);
  });
}

}  // namespace
