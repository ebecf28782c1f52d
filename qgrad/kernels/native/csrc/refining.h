// Scales that depend on how a group's values round. The twin of portable/elements/refining.py, which explains them.
#pragma once
#include "any_format.h"
#include "panels.h"
#include "scale_rules.h"
#include "statistics.h"

namespace {

// Rounds magnitudes to nearest: the last bit of a large enough addend is worth one step.
struct NearestFloat {
  Ints lowest, high, raise;  // magnitudes are ordered as their bits are, and integers leave the multipliers free

  static bool fits(const Job& job) {
    const Element& element = job.element;
    return element.kind == FLOAT && element.rounding == NEAREST && !(element.positive_floor > 0) && element.frac_bits < 23 &&
           element.high < 0x1p100f && Minifloat(job).has_usual_magnitudes();
  }

  explicit NearestFloat(const Element& element)
      : lowest((Ints)splat(power_of_two(element.min_exponent))), high((Ints)splat(element.high)), raise(Ints{} + ((23 - element.frac_bits) << 23)) {}

  INLINE Floats operator()(Floats size) const {
    const Ints held = (Ints)size < high ? (Ints)size : high, binade = held & int32_t(EXPONENT_BITS);
    const Floats addend = (Floats)((binade > lowest ? binade : lowest) + raise);
    return ((Floats)held + addend) - addend;
  }
};

INLINE Floats finite_size(Floats x) { return (Floats)((Words)magnitude(x) & (Words)(magnitude(x) < INF)); }

constexpr int AHEAD = 8;

// Calls body(slot, first, lanes, room for a panel) for all items. Before each AHEAD panels, foresee(slots, first)
// fills a slot for each: their divisions then overlap, where one panel's would keep its rows waiting.
template <class Slot, class Foresee, class Body> INLINE void each_panel(const Job& job, const Panels& panels, Foresee foresee, Body body) {
  each_share(job, ceil_div(panels.items, AHEAD * LANES), [&](int64_t begin, int64_t end) {
    Floats panel[SUM_SPAN];
    Slot slots[AHEAD];
    for (int64_t first = begin * AHEAD * LANES; first < end * AHEAD * LANES && first < panels.items;) {
      foresee(slots, first);
      for (int at = 0; at < AHEAD && first < panels.items; ++at, first += LANES) {
        const int lanes = int(smaller<int64_t>(LANES, panels.items - first));
        body(slots[at], first, lanes, panel);
      }
    }
  });
}

// The entry of each item's group, from the item `first` on. Zeros fill up the lanes.
INLINE Floats of_items(const float* per_group, const Panels& panels, int64_t first) {
  if (panels.spans == 1 && first + LANES <= panels.items) return load(per_group + first);
  Floats entries = {};
  for (int lane = 0; lane < LANES && first + lane < panels.items; ++lane) entries[lane] = per_group[(first + lane) / panels.spans];
  return entries;
}

void round_panel(const Job& job, Floats* panel, int rows) {
  with_mode(job.element.rounding, [&](auto mode) {
    with_format(job, [&](const auto& format) {
      convert_in_stages<false, decltype(mode)::value>(format, Flow{(float*)panel, (float*)panel, rows * LANES}, Noise(0, 0, 1));
    });
  });
}

INLINE Floats times(Floats range, Floats trial) { return at_most(range * trial, splat(LARGEST_FLOAT)); }

// One trial's scale, for values in units of their range's binade.
struct Trial {
  Floats up, down, zero;
};

struct Trials {
  Floats over, under, binade;
  Trial scales[MOST_TRIALS];

  INLINE Floats unit() const { return (Floats)(0x7f000000u - (Words)binade); }
};

// In short loops, so that the processor has several panels in flight.
INLINE void derive_trials(const ScaleRules rules, const float* factors, int count, Trials* slots) {
  for (int at = 0; at < count; ++at) {
    const Floats trial = splat(factors[at]);
    Words codes[AHEAD];
#pragma GCC unroll 1
    for (int i = 0; i < AHEAD; ++i) codes[i] = rules.code_of(times(slots[i].over, trial), times(slots[i].under, trial));
#pragma GCC unroll 1
    for (int i = 0; i < AHEAD; ++i) {
      const Floats zero = rules.rule == AFFINE ? rules.zero_point_of(codes[i], times(slots[i].under, trial)) : Floats{};
      slots[i].scales[at] = {rules.up_of(codes[i]) * slots[i].binade, rules.down_of(codes[i]) * slots[i].unit(), zero};
    }
  }
}

__attribute__((noinline)) void foresee_trials(const Job& job, ScaleRules rules, const Panels& panels, const float* most, const float* below, int64_t first, Trials* slots) {
  for (int i = 0; i < AHEAD; ++i, first += LANES) {
    const Floats over = of_items(most, panels, first), under = rules.rule == AFFINE ? of_items(below, panels, first) : Floats{};
    slots[i].over = over, slots[i].under = under;
    slots[i].binade = clamp((Floats)((Words)at_least(over, under) & EXPONENT_BITS), splat(0x1p-126f), splat(0x1p126f));
  }
  if (rules.rule != TWO_LEVEL || rules.rounds_up) return derive_trials(rules, job.trials, job.element.trial_count, slots);
  rules.rule = TWO_LEVEL, rules.rounds_up = false;  // as constants, for a copy without branches
  derive_trials(rules, job.trials, job.element.trial_count, slots);
}

// `prepare(x, unit)` gives the rows that `error_of(rows, trial)` takes.
template <class Prepare, class Error>
INLINE void search_with(const Job& job, const ScaleRules rules, const Panels& panels, float* most, float* below, Prepare prepare, Error error_of) {
  const int trials = job.element.trial_count;
  const int64_t spans = panels.spans;
  const bool is_affine = rules.rule == AFFINE;
  float* const partial = job.scratch + 3 * job.groups.count;
  const float* const factors = job.trials;
  auto foresee = [&](Trials* slots, int64_t first) INLINE_LAMBDA { foresee_trials(job, rules, panels, most, below, first, slots); };
  each_panel<Trials>(job, panels, foresee, [=, items = panels.items](const Trials& own, int64_t first, int lanes, Floats* panel) INLINE_LAMBDA {
    panels.gather(first, lanes, panel, [=, unit = own.unit()](Floats x) INLINE_LAMBDA { return prepare(x, unit); });
    Floats least = {}, best = {};
    for (int at = 0; at < trials; ++at) {
      const Floats error = error_of(panel, own.scales[at]);
      if (spans > 1) store(partial + at * items + first, error, lanes);
      const Ints is_better = at ? error < least : ~Ints{};
      least = is_better ? error : least, best = is_better ? splat(factors[at]) : best;
    }
    if (spans > 1) return;
    store(most + first, times(own.over, best), lanes);
    if (is_affine) store(below + first, times(own.under, best), lanes);
  });
  for (int64_t group = 0; spans > 1 && group < job.groups.count; ++group) {
    float least = 0, best = 0;
    for (int at = 0; at < trials; ++at) {
      const float error = ordered_sum(partial + at * panels.items + group * spans, spans);
      if (!at || error < least) least = error, best = job.trials[at];
    }
    most[group] = smaller(most[group] * best, LARGEST_FLOAT);
    if (is_affine) below[group] = smaller(below[group] * best, LARGEST_FLOAT);
  }
}

// Multiplies each group's range by its best trial.
void search_ranges(const Job& job, const ScaleRules rules, const void* source, float* most, float* below) {
  const Panels panels(job, source);
  const Element& element = job.element;
  const int rows = panels.rows;
  const bool is_affine = rules.rule == AFFINE;
  auto squares = [rows](const Floats* panel, Trial trial, auto round) INLINE_LAMBDA {
    return sum_rows(rows, [=](int row) INLINE_LAMBDA {
      const Floats difference = panel[row] - round(panel[row] * trial.up) * trial.down;
      return difference * difference;
    });
  };
  // In the first two cases zero rounds to itself, and so can stand for what is to be left out.
  if (NearestFloat::fits(job)) {
    const NearestFloat round(element);
    return search_with(
        job, rules, panels, most, below, [](Floats x, Floats unit) INLINE_LAMBDA { return finite_size(x) * unit; },
        [=](const Floats* panel, Trial trial) INLINE_LAMBDA { return squares(panel, trial, round); });
  }
  const Floats low = splat(element.low), high = splat(element.high), floor = splat(element.positive_floor);
  if (element.kind == GRID && element.rounding == NEAREST && !(element.positive_floor > 0) && !element.frac_bits && Grid(job).is_usual()) {
    return search_with(
        job, rules, panels, most, below, [](Floats x, Floats unit) INLINE_LAMBDA { return magnitude(x) < INF ? x * unit : Floats{}; },
        [=](const Floats* panel, Trial trial) INLINE_LAMBDA {
          const Floats from = is_affine ? -trial.zero : low, to = high - trial.zero;
          return squares(panel, trial, [=](Floats x) INLINE_LAMBDA { return round_even(clamp(x, from, to)); });
        });
  }
  search_with(
      job, rules, panels, most, below, [](Floats x, Floats unit) INLINE_LAMBDA { return magnitude(x) < INF ? x * unit : splat(NOT_A_NUMBER); },
      [&](const Floats* panel, Trial trial) {
        Floats rounded[SUM_SPAN];
        for (int row = 0; row < rows; ++row) {
          Floats scaled = panel[row] * trial.up;
          if (element.positive_floor > 0) scaled = panel[row] > 0.0f ? at_least(scaled, floor) : scaled;
          rounded[row] = is_affine ? clamp(scaled, -trial.zero, high - trial.zero) : scaled;
        }
        round_panel(job, rounded, rows);
        for (int row = 0; row < rows; ++row) {
          const Floats difference = panel[row] - rounded[row] * trial.down;
          rounded[row] = panel[row] == panel[row] ? difference * difference : Floats{};
        }
        return fold(rounded, rows);
      });
}

// <x, x> and <x, coded>.
struct Products {
  Floats norm, overlap;

  INLINE Products operator+(const Products& other) const { return {norm + other.norm, overlap + other.overlap}; }
  INLINE Floats ratio() const { return overlap > 0.0f ? norm / overlap : splat(1.0f); }
};

// Replaces each block's norm with its run's ratio.
void share_ratios(const Job& job, float* norms, const float* overlaps) {
  const Groups groups = job.groups;
  const int per_run = job.blocks_per_run;
  const int64_t blocks = ceil_div(groups.length, groups.block), runs = ceil_div(blocks, per_run);
  Products sums[EDEN_RUN];
  auto folded = [&](int count) INLINE_LAMBDA {
    while (count /= 2)
      for (int at = 0; at < count; ++at) sums[at] = sums[at] + sums[at + count];
    return sums[0].ratio();
  };
  int64_t done = 0;  // whole runs that follow each other
  if (groups.inner == 1 && blocks % per_run == 0 && per_run == 8 && LANES <= 8) {
    for (; done + LANES <= groups.outer * runs; done += LANES) {
      Floats turned[2][8];
      for (int at = 0; at < 8; at += LANES)
        load_turned(norms + 8 * done + at, 8, turned[0] + at), load_turned(overlaps + 8 * done + at, 8, turned[1] + at);
      for (int at = 0; at < 8; ++at) sums[at] = {turned[0][at], turned[1][at]};
      const Floats ratio = folded(8);
      for (int lane = 0; lane < LANES; ++lane)
        for (int at = 0; at < 8; ++at) norms[8 * (done + lane) + at] = ratio[lane];
    }
  }
  for (int64_t run = done; run < groups.outer * runs; ++run) {
    const int64_t along = run % runs * per_run, first = (run / runs * blocks + along) * groups.inner;
    const int count = int(smaller<int64_t>(per_run, blocks - along));
    each_vector(groups.inner, [&](int64_t column, int lanes) INLINE_LAMBDA {
      auto place = [&](int at) INLINE_LAMBDA { return first + at * groups.inner + column; };
      for (int at = 0; at < per_run; ++at) sums[at] = at < count ? Products{load(norms + place(at), lanes), load(overlaps + place(at), lanes)} : Products{};
      const Floats ratio = folded(per_run);
      for (int at = 0; at < count; ++at) store(norms + place(at), ratio, lanes);
    });
  }
}

// EDEN's factor for each block, which is rounded under `up` and the e4m3 in `codes`. They are left in the scratch.
const float* eden_ratios(const Job& job, const void* source, const float* up, const float* codes) {
  const Panels panels(job, source);
  const NearestFloat round(job.element);
  float *const norms = job.scratch + 3 * job.groups.count, *const overlaps = norms + job.groups.count;
  auto foresee = [&](Floats* e4m3s, int64_t first) INLINE_LAMBDA {
    for (int i = 0; i < AHEAD; ++i) e4m3s[i] = e4m3_value((Words)of_items(codes, panels, first + i * LANES));
  };
  each_panel<Floats>(job, panels, foresee, [=, rows = panels.rows](Floats e4m3, int64_t first, int lanes, Floats* panel) INLINE_LAMBDA {
    panels.gather(first, lanes, panel, [own_up = load(up + first, lanes)](Floats x) INLINE_LAMBDA { return finite_size(x) * own_up; });
    const Products sums = sum_rows(rows, [=](int row) INLINE_LAMBDA {
      return Products{panel[row] * panel[row], panel[row] * round(panel[row])};
    });
    const Floats divisor = at_least(e4m3, splat(0x1p-9f));
    store(norms + first, sums.norm * divisor * divisor, lanes);
    store(overlaps + first, sums.overlap * divisor * e4m3, lanes);
  });
  share_ratios(job, norms, overlaps);
  return norms;
}

}  // namespace
