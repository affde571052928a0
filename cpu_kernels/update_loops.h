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
    case Rule::kAdagrad: return slot == 0 ? width : 0;
    case Rule::kRowwiseAdagrad: return slot == 0 ? 1 : 0;
    case Rule::kAdam: return width;
    case Rule::kPartialRowwiseAdam: return slot == 0 ? width : 1;
    default: return 0;
  }
}

// Two sums, since one would wait for each of its additions.
JEMBED_INLINE float MeanSquare(const float* grad, int64_t width) {
  Floats squares = {}, others = {};
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = Load(grad + column, lanes), sum = squares + g * g;
    squares = others;
    others = sum;
  });
  return SumOfLanes(squares + others) / static_cast<float>(width);
}

// Before the rest, so that its square root and division are under way while another row is updated.
template <Rule kRule>
JEMBED_INLINE float RateOfRow(const UpdateJob& job, int32_t id, const float* grad) {
  const Settings& s = job.settings;
  if constexpr (kRule == Rule::kRowwiseAdagrad) {
    float& squares = job.slots[0][id];
    squares += MeanSquare(grad, job.table.width);
    return s.learning_rate / (__builtin_sqrtf(squares) + s.eps);
  } else if constexpr (kRule == Rule::kPartialRowwiseAdam) {
    float& squares = job.slots[1][id];
    squares = s.b2 * squares + s.one_minus_b2 * MeanSquare(grad, job.table.width);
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
  float* second = job.slots[1] + id * SlotWidth(kRule, 1, width);
  const float kept = 1 - s.learning_rate * s.weight_decay;
  const uint32_t row_seed = Mix(job.seed ^ (sizeof(T) == 2 && job.tags ? job.tags[id] : id));
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = Load(grad + column, lanes);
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
    if constexpr (kRule == Rule::kAdam || kRule == Rule::kPartialRowwiseAdam) {
      const Floats mean = s.b1 * Load(first + column, lanes) + s.one_minus_b1 * g;
      Store(first + column, mean, lanes);
      direction = mean * s.correction1;
    }
    if constexpr (kRule == Rule::kAdam) {
      const Floats squares = s.b2 * Load(second + column, lanes) + s.one_minus_b2 * (g * g);
      Store(second + column, squares, lanes);
      direction /= Sqrt(squares * s.correction2) + s.eps;
    }
    Floats value = g;
    if constexpr (kRule != Rule::kAssign) value = kept * Load(row + column, lanes) - rate * direction;
    if (sizeof(T) == 2 && job.stochastic) {
      value = RoundStochastically(row, value, Noise(row_seed, column));
    }
    Store(row + column, value, lanes);
  });
}

template <int kInto, class T, Rule kRule>
JEMBED_INLINE void PrefetchRow(const UpdateJob& job, int64_t id) {
  const int64_t width = job.table.width;
  Prefetch<kInto>(static_cast<const T*>(job.table.data) + id * width, width * sizeof(T));
  if (sizeof(T) == 2 && job.tags) __builtin_prefetch(job.tags + id, 0, kInto);
  for (int slot = 0; slot < 2; ++slot) {
    const int64_t floats = SlotWidth(kRule, slot, width);
    if (floats == 1) __builtin_prefetch(job.slots[slot] + id, 0, kInto);
    if (floats > 1) Prefetch<kInto>(job.slots[slot] + id * floats, floats * sizeof(float));
  }
}

// One line of each array's row is enough to have its page found. See kRowsInABurst.
template <class T, Rule kRule>
JEMBED_INLINE void ScoutRow(const UpdateJob& job, int64_t id) {
  __builtin_prefetch(static_cast<const T*>(job.table.data) + id * job.table.width, 0, kIntoL2);
  for (int slot = 0; slot < 2; ++slot) {
    const int64_t floats = SlotWidth(kRule, slot, job.table.width);
    if (floats > 0) __builtin_prefetch(job.slots[slot] + id * floats, 0, kIntoL2);
  }
}

// Hands out each run's float32 sum. Most runs are one entry, whose row can be used where it lies.
class RunSums {
 public:
  JEMBED_INLINE explicit RunSums(const PoolJob& runs)
      : runs_(runs),
        sum_(PoolFunctionFor(runs)),
        is_plain_(runs.table.dtype == Dtype::kFloat32 && !runs.weights) {}

  JEMBED_INLINE const float* Get(int64_t run, int64_t width, float* room, float* scratch) {
    const int64_t start = runs_.offsets[run];
    if (runs_.offsets[run + 1] > start + 1 || runs_.mask) {
      runs_.offsets += run;
      runs_.out.data = room;
      if (__builtin_expect(runs_.offsets[1] - start > kLongBag, 0)) SumLongBag(runs_, 0, scratch);
      else sum_(runs_, 0, 1, scratch);
      runs_.offsets -= run;
      return room;
    }
    const int64_t id = runs_.ids[start];
    const int64_t later = runs_.ids[start + kEntriesAhead < runs_.num_ids ? start + kEntriesAhead : start];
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
  static constexpr int64_t kEntriesAhead = 6;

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
  const int64_t ahead = RowsAhead(2 * (width * sizeof(T) + state_bytes));
  for (int64_t i = 0; i < ahead && i < count; ++i) PrefetchRow<kIntoL2, T, kRule>(job, rows[i]);
  RunSums sums(runs);
  const float* last_grad = nullptr;
  float last_rate = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (state_bytes > 0 && i % kRowsInABurst == 0) {
      for (int64_t at = i + ahead; at < i + ahead + kRowsInABurst && at < count; ++at) {
        ScoutRow<T, kRule>(job, rows[at]);
      }
    }
    if (i + ahead < count) PrefetchRow<kIntoL2, T, kRule>(job, rows[i + ahead]);
    float* room = scratch + (1 + i % 2) * step;
    const float* grad = sums.Get(i, width, room, scratch);
    if (job.settings.l2 != 0) {
      const T* row = static_cast<const T*>(job.table.data) + rows[i] * width;
      ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
        Store(room + column, Load(grad + column, lanes) + job.settings.l2 * Load(row + column, lanes), kLanes);
      });
      grad = room;
    }
    const float rate = RateOfRow<kRule>(job, rows[i], grad);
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
