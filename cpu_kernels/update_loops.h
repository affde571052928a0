// The fused rules, which restate those of jembed/optim/_formulas.py. Only row_loops.cc includes this.
#pragma once

#include "vectors.h"

namespace jembed {
namespace {

// How many floats of state a row has in the rule's slot.
JEMBED_INLINE int64_t SlotWidth(Rule rule, int slot, int64_t width) {
  switch (rule) {
    case Rule::kAdagrad: return slot == 0 ? width : 0;
    case Rule::kRowwiseAdagrad: return slot == 0 ? 1 : 0;
    case Rule::kAdam: return width;
    case Rule::kPartialRowwiseAdam: return slot == 0 ? width : 1;
    default: return 0;
  }
}

JEMBED_INLINE float MeanSquare(const float* grad, int64_t width) {
  Floats squares = {};
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = Load(grad + column, lanes);
    squares += g * g;
  });
  return SumOfLanes(squares) / static_cast<float>(width);
}

template <class T, Rule kRule>
JEMBED_INLINE void UpdateRow(const UpdateJob& job, int32_t id, float* grad) {
  const int64_t width = job.table.width;
  const Settings& s = job.settings;
  T* row = static_cast<T*>(job.table.data) + id * width;
  float* first = job.slots[0] + id * SlotWidth(kRule, 0, width);
  float* second = job.slots[1] + id * SlotWidth(kRule, 1, width);

  if (s.l2 != 0) {
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(grad + column, Load(grad + column, lanes) + s.l2 * Load(row + column, lanes), lanes);
    });
  }

  float rate = s.learning_rate;
  if constexpr (kRule == Rule::kRowwiseAdagrad) {
    *first += MeanSquare(grad, width);
    rate /= __builtin_sqrtf(*first) + s.eps;
  } else if constexpr (kRule == Rule::kPartialRowwiseAdam) {
    *second = s.b2 * *second + s.one_minus_b2 * MeanSquare(grad, width);
    rate /= __builtin_sqrtf(*second * s.correction2) + s.eps;
  }

  const float kept = 1 - s.learning_rate * s.weight_decay;
  const uint32_t row_seed = Mix(job.seed ^ (sizeof(T) == 2 && job.tags ? job.tags[id] : id));
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats g = Load(grad + column, lanes);
    Floats direction = g;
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
    if (floats > 0) Prefetch<kInto>(job.slots[slot] + id * floats, floats * sizeof(float));
  }
}

template <Rule kRule, class T>
void UpdateRows(const T*, const UpdateJob& shared_job, const int32_t* rows, int64_t count,
                int64_t known, float* grads) {
  const UpdateJob job = shared_job;  // A local copy cannot be changed by the stores below.
  const int64_t width = job.table.width;
  const int64_t far = RowsAhead(width * sizeof(T)), near = (far + 7) / 8;
  for (int64_t i = 0; i < count; ++i) {
    if (i + far < known) PrefetchRow<kIntoL2, T, kRule>(job, rows[i + far]);
    if (i + near < known) PrefetchRow<kIntoL1, T, kRule>(job, rows[i + near]);
    UpdateRow<T, kRule>(job, rows[i], grads + i * width);
  }
}

void Update(const UpdateJob& job, const int32_t* rows, int64_t count, int64_t known, float* grads) {
  WithType(job.table.dtype, [&](auto* type) {
    switch (job.rule) {
      case Rule::kAssign:
        return UpdateRows<Rule::kAssign>(type, job, rows, count, known, grads);
      case Rule::kSgd:
        return UpdateRows<Rule::kSgd>(type, job, rows, count, known, grads);
      case Rule::kAdagrad:
        return UpdateRows<Rule::kAdagrad>(type, job, rows, count, known, grads);
      case Rule::kRowwiseAdagrad:
        return UpdateRows<Rule::kRowwiseAdagrad>(type, job, rows, count, known, grads);
      case Rule::kAdam:
        return UpdateRows<Rule::kAdam>(type, job, rows, count, known, grads);
      case Rule::kPartialRowwiseAdam:
        return UpdateRows<Rule::kPartialRowwiseAdam>(type, job, rows, count, known, grads);
    }
  });
}

int64_t SlotWidthOf(Rule rule, int slot, int64_t width) { return SlotWidth(rule, slot, width); }

}  // namespace
}  // namespace jembed
