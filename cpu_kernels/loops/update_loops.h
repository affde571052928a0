// The fused rules, which restate those of jembed/optim/_formulas.py. Only row_loops.cc includes this.
#pragma once

#include "pool_loops.h"
#include "vectors.h"

namespace jembed {
namespace {

// How many floats of state a row has in the rule's slot.
JEMBED_INLINE int64_t SlotWidth(Rule rule, int slot, int64_t width) {
  switch (rule) {
    case Rule::kMomentum:
    case Rule::kNesterov:
    case Rule::kLars:
    case Rule::kAdagrad: return slot == 0 ? width : 0;
    case Rule::kRowwiseAdagrad: return slot == 0 ? 1 : 0;
    case Rule::kLamb:
    case Rule::kFtrl:
    case Rule::kAdam: return width;
    case Rule::kPartialRowwiseAdam: return slot == 0 ? width : 1;
    default: return 0;
  }
}

// Two sums, since one would wait for each of its additions.
template <class T>
JEMBED_INLINE float MeanSquare(const T* grad, int64_t width) {
  Floats squares = {}, others = {};
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = Load(grad + column, lanes), sum = squares + g * g;
    squares = others;
    others = sum;
  });
  return SumOfLanes(squares + others) / static_cast<float>(width);
}

JEMBED_INLINE float RatioOrOne(float above, float below) {
  return above == 0 || below == 0 ? 1 : above / below;
}

// A run of one entry is read where it lies. Adding it to zero gives it the bits of a sum.
JEMBED_INLINE Floats LoadSum(const float* grad, int lanes) { return Load(grad, lanes) + 0.0f; }

// Moves Adam's two moments, from `at` on, and returns the direction of its step.
JEMBED_INLINE Floats StepMoments(const UpdateJob& job, int64_t at, Floats g, int lanes) {
  const Settings& s = job.settings;
  const Floats mean = s.b1 * Load(job.slots[0] + at, lanes) + s.one_minus_b1 * g;
  const Floats squares = s.b2 * Load(job.slots[1] + at, lanes) + s.one_minus_b2 * (g * g);
  Store(job.slots[0] + at, mean, lanes);
  Store(job.slots[1] + at, squares, lanes);
  return mean * s.correction1 / (Sqrt(squares * s.correction2) + s.eps);
}

// Moves FTRL's two sums, from `at` on, and returns the row's new values.
JEMBED_INLINE Floats StepFtrl(const UpdateJob& job, int64_t at, Floats row, Floats g, int lanes) {
  const Settings& s = job.settings;
  const auto solve = [&](Floats linear, Floats root) JEMBED_LAMBDA {
    const Floats shrunk = Select(linear < 0.0f, -linear - s.l1, s.l1 - linear);
    return Select(Abs(linear) <= s.l1, Floats{}, shrunk / ((s.beta + root) / s.learning_rate + s.l2));
  };
  const Floats before = Load(job.slots[0] + at, lanes), linear = Load(job.slots[1] + at, lanes);
  const Floats squares = before + g * g, old_root = Sqrt(before), root = Sqrt(squares);
  const Floats implied = solve(linear, old_root);
  const Ints was_set = Abs(row - implied) > s.relative_gap * Abs(implied) + s.absolute_gap;
  const Floats start = Select(was_set, -row * ((s.beta + old_root) / s.learning_rate), linear);
  const Floats growth = Select(root + old_root == 0.0f, Floats{}, g * g / (root + old_root));
  const Floats moved = start + g - growth / s.learning_rate * row;
  const Ints paused = (Splat(s.learning_rate) == 0.0f) | (s.beta + squares == 0.0f);
  Store(job.slots[0] + at, squares, lanes);
  Store(job.slots[1] + at, Select(paused, linear, moved), lanes);
  return Select(paused, row, solve(moved, root));
}

// Before the rest, so that its square root and division are under way while another row is updated.
// A rule that changes the gradient first writes it to `room`, and points `grad` there.
template <class T, Rule kRule>
JEMBED_INLINE float RateOfRow(const UpdateJob& job, int32_t id, const float*& grad, float* room) {
  const Settings& s = job.settings;
  const int64_t width = job.table.width;
  const T* row = static_cast<const T*>(job.table.data) + id * width;
  if (kRule == Rule::kLamb || (kRule != Rule::kFtrl && s.l2 != 0)) {
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Floats g = LoadSum(grad + column, lanes);
      if constexpr (kRule == Rule::kLamb) g = StepMoments(job, id * width + column, g, lanes);
      const float decay = kRule == Rule::kLamb ? s.weight_decay : s.l2;
      Store(room + column, g + decay * Load(row + column, lanes), kLanes);
    });
    grad = room;
  }
  if constexpr (kRule == Rule::kLamb || kRule == Rule::kLars) {
    const float size = __builtin_sqrtf(MeanSquare(row, width));
    const float change = __builtin_sqrtf(MeanSquare(grad, width));
    if (kRule == Rule::kLamb) return s.learning_rate * RatioOrOne(size, change);
    return s.learning_rate * RatioOrOne(s.trust_coefficient * size, change + s.weight_decay * size);
  }
  if constexpr (kRule == Rule::kRowwiseAdagrad) {
    float& squares = job.slots[0][id];
    squares += MeanSquare(grad, width);
    return s.learning_rate / (__builtin_sqrtf(squares) + s.eps);
  } else if constexpr (kRule == Rule::kPartialRowwiseAdam) {
    float& squares = job.slots[1][id];
    squares = s.b2 * squares + s.one_minus_b2 * MeanSquare(grad, width);
    return s.learning_rate / (__builtin_sqrtf(squares * s.correction2) + s.eps);
  }
  return s.learning_rate;
}

template <class T, Rule kRule>
JEMBED_INLINE void UpdateRow(const UpdateJob& job, int32_t id, const float* grad, float rate) {
  const int64_t width = job.table.width;
  const Settings& s = job.settings;
  T* row = static_cast<T*>(job.table.data) + id * width;
  float* first = job.slots[0] + id * SlotWidth(kRule, 0, width);
  const float kept = kRule == Rule::kLamb ? 1 : 1 - s.learning_rate * s.weight_decay;
  const uint32_t row_seed = Mix(job.seed ^ (sizeof(T) == 2 && job.tags ? job.tags[id] : id));
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = LoadSum(grad + column, lanes);
    Floats direction = g;
    if constexpr (kRule == Rule::kMomentum || kRule == Rule::kNesterov) {
      const Floats velocity = s.momentum * Load(first + column, lanes) + g;
      Store(first + column, velocity, lanes);
      direction = kRule == Rule::kMomentum ? velocity : g + s.momentum * velocity;
    }
    if constexpr (kRule == Rule::kAdagrad) {
      const Floats squares = Load(first + column, lanes) + g * g;
      Store(first + column, squares, lanes);
      direction = g / (Sqrt(squares) + s.eps);
    }
    if constexpr (kRule == Rule::kPartialRowwiseAdam) {
      const Floats mean = s.b1 * Load(first + column, lanes) + s.one_minus_b1 * g;
      Store(first + column, mean, lanes);
      direction = mean * s.correction1;
    }
    if constexpr (kRule == Rule::kAdam) direction = StepMoments(job, id * width + column, g, lanes);
    Floats value = kRule == Rule::kAssign ? g : Load(row + column, lanes);
    if constexpr (kRule == Rule::kLars) {
      const Floats change = rate * (g + s.weight_decay * value);
      const Floats velocity = s.momentum * Load(first + column, lanes) + change;
      Store(first + column, velocity, lanes);
      value -= velocity;
    } else if constexpr (kRule == Rule::kFtrl) {
      value = StepFtrl(job, id * width + column, value, g, lanes);
    } else if constexpr (kRule != Rule::kAssign) {
      value = kept * value - rate * direction;
    }
    if (sizeof(T) == 2 && job.stochastic) {
      value = RoundStochastically(row, value, Noise(row_seed, column));
    }
    Store(row + column, value, lanes);
  });
}

template <class T, Rule kRule>
JEMBED_INLINE void PrefetchRow(const UpdateJob& job, int64_t id) {
  const int64_t width = job.table.width;
  Prefetch(static_cast<const T*>(job.table.data) + id * width, width * sizeof(T));
  if (sizeof(T) == 2 && job.tags) PrefetchLine(job.tags + id);
  for (int slot = 0; slot < 2; ++slot) {
    const int64_t floats = SlotWidth(kRule, slot, width);
    if (floats == 1) PrefetchLine(job.slots[slot] + id);
    if (floats > 1) Prefetch(job.slots[slot] + id * floats, floats * sizeof(float));
  }
}

// One line of each array's row is enough to have its page found. See kRowsInABurst.
template <class T, Rule kRule>
JEMBED_INLINE void ScoutRow(const UpdateJob& job, int64_t id) {
  PrefetchLine(static_cast<const T*>(job.table.data) + id * job.table.width);
  for (int slot = 0; slot < 2; ++slot) {
    const int64_t floats = SlotWidth(kRule, slot, job.table.width);
    if (floats > 0) PrefetchLine(job.slots[slot] + id * floats);
  }
}

// Hands out each run's float32 sum. Most runs are one entry, whose row can be used where it lies.
template <int kWidth>
class RunSums {
 public:
  JEMBED_INLINE explicit RunSums(const PoolJob& runs)
      : runs_(runs),
        sum_(PoolFunctionFor(runs)),
        is_plain_(runs.table.dtype == Dtype::kFloat32 && !runs.weights) {}

  JEMBED_INLINE const float* Get(int64_t run, int64_t width, float* room, float* scratch) {
    const int64_t start = runs_.offsets[run];
    const int64_t end = runs_.offsets[run + 1];
    if (end > start + 1 || runs_.mask) {
      if (kWidth && !runs_.weights && !runs_.mask && end - start <= kLongBag) {
        WithType(runs_.table.dtype, [&](auto* type) JEMBED_LAMBDA { AddUp(type, start, end, room); });
        return room;
      }
      runs_.offsets += run;
      runs_.out.data = room;
      if (__builtin_expect(end - start > kLongBag, 0)) SumLongBag(runs_, 0, scratch);
      else sum_(runs_, 0, 1, scratch);
      runs_.offsets -= run;
      return room;
    }
    const int64_t id = runs_.ids[start];
    const int64_t later = IdAhead(start);
    if (is_plain_) {
      Prefetch<kIntoL1>(static_cast<const float*>(runs_.table.data) + later * width, 4 * width);
      return static_cast<const float*>(runs_.table.data) + id * width;
    }
    const float weight = runs_.weights ? runs_.weights[start] : 1;
    WithType(runs_.table.dtype, [&](auto* type) JEMBED_LAMBDA {
      const auto* values = static_cast<decltype(type)>(runs_.table.data);
      Prefetch<kIntoL1>(values + later * width, sizeof *values * width);
      ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
        Store(room + column, weight * Load(values + id * width + column, lanes), kLanes);
      });
    });
    return room;
  }

 private:
  static constexpr int64_t kEntriesAhead = 16;

  JEMBED_INLINE int64_t IdAhead(int64_t position) const {
    return runs_.ids[position + kEntriesAhead < runs_.num_ids ? position + kEntriesAhead : position];
  }

  // Most runs of several entries are so short that a call of `sum_` would take longer than they do.
  template <class T>
  JEMBED_INLINE void AddUp(const T*, int64_t position, int64_t end, float* room) const {
    constexpr int kVectors = kWidth ? kWidth / kLanes : 1;
    const T* values = static_cast<const T*>(runs_.table.data);
    Floats sums[kVectors] = {};
    for (; position < end; ++position) {
      Prefetch<kIntoL1>(values + IdAhead(position) * kWidth, sizeof(T) * kWidth);
      const T* row = values + int64_t{runs_.ids[position]} * kWidth;
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sums[v] += Load(row + v * kLanes, kLanes);
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) Store(room + v * kLanes, sums[v], kLanes);
  }

  PoolJob runs_;
  const PoolFunction sum_;
  const bool is_plain_;
};

// A `kWidth` of 0 stands for any.
template <Rule kRule, int kWidth, class T>
void UpdateRows(const T*, const UpdateJob& shared_job, const PoolJob& runs, const int32_t* rows,
                int64_t count, float* scratch) {
  UpdateJob job = shared_job;  // A local copy cannot be changed by the stores below.
  if (kWidth) job.table.width = kWidth;
  const int64_t width = job.table.width, step = (width / kScratchStep + 1) * kScratchStep;
  const int64_t state_bytes = 4 * (SlotWidth(kRule, 0, width) + SlotWidth(kRule, 1, width));
  const int64_t ahead = RowsAhead(2 * (width * sizeof(T) + state_bytes), job.table.rows);
  for (int64_t i = 0; i < ahead && i < count; ++i) PrefetchRow<T, kRule>(job, rows[i]);
  RunSums<kWidth> sums(runs);
  const float* last_grad = nullptr;
  float last_rate = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (state_bytes > 0 && i % kRowsInABurst == 0) {
      for (int64_t at = i + ahead; at < i + ahead + kRowsInABurst && at < count; ++at) {
        ScoutRow<T, kRule>(job, rows[at]);
      }
    }
    if (i + ahead < count) PrefetchRow<T, kRule>(job, rows[i + ahead]);
    float* room = scratch + (1 + i % 2) * step;
    const float* grad = sums.Get(i, width, room, scratch);
    const float rate = RateOfRow<T, kRule>(job, rows[i], grad, room);
    if (i > 0) UpdateRow<T, kRule>(job, rows[i - 1], last_grad, last_rate);
    last_grad = grad;
    last_rate = rate;
  }
  if (count > 0) UpdateRow<T, kRule>(job, rows[count - 1], last_grad, last_rate);
}

// The usual widths of the usual rules are unrolled. Each one more takes a while to compile.
template <Rule kRule, int kWidth = 128, class T, class... Rest>
void UpdateRowsOfWidth(const T* type, const UpdateJob& job, const Rest&... rest) {
  constexpr bool kIsUsual = kRule == Rule::kSgd || kRule == Rule::kRowwiseAdagrad;
  if constexpr (kIsUsual && kWidth >= 16 && kLanes > 4) {
    if (job.table.width == kWidth) return UpdateRows<kRule, kWidth>(type, job, rest...);
    UpdateRowsOfWidth<kRule, kWidth / 2>(type, job, rest...);
  } else {
    UpdateRows<kRule, 0>(type, job, rest...);
  }
}

template <int kRule = 0>
void Update(const UpdateJob& job, const PoolJob& runs, const int32_t* rows, int64_t count,
            float* scratch) {
  if constexpr (kRule < static_cast<int>(Rule::kCount)) {
    if (static_cast<int>(job.rule) != kRule) return Update<kRule + 1>(job, runs, rows, count, scratch);
    WithType(job.table.dtype, [&](auto* type) {
      UpdateRowsOfWidth<static_cast<Rule>(kRule)>(type, job, runs, rows, count, scratch);
    });
  }
}

int64_t SlotWidthOf(Rule rule, int slot, int64_t width) { return SlotWidth(rule, slot, width); }

}  // namespace
}  // namespace jembed
