// The loops over rows, which row_loops.cc compiles once for each instruction set.
//
// Keep this header free of inline functions: the linker could pick a copy that was compiled for an
// instruction set that the machine lacks.
#pragma once

#include <cstdint>

namespace jembed {

// Only a table that is pooled can have codes.
enum class Dtype : int32_t { kFloat32, kBfloat16, kFloat16, kCode8, kCode4, kFloat8 };

constexpr int32_t kNoRow = -1;
constexpr int64_t kNoPadding = INT64_MIN;  // equal to no int32 id

// A float32 sum drifts once it is far larger than its terms. So a longer bag is summed in chunks of
// this many ids, counted from its start, and those are added in float64.
constexpr int32_t kLongBag = 1024;

struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows;
  int64_t width;
};

// Output row b is made from the rows that ids[offsets[b]] to ids[offsets[b + 1] - 1] name.
struct PoolJob {
  Matrix table;
  const int32_t* ids;  // any values: those that name no row are left out
  int64_t num_ids;     // how far the prefetch may look ahead
  int64_t padding_id;
  const int32_t* offsets;  // already screened; null gives one row for each id
  const float* weights;    // may be null
  Matrix out;
  int32_t* counts;  // may be null

  // For sums alone. If the bags are this many features' batches, they are written side by side:
  // bag b of feature f goes to the output row b * features + f. 0 is as 1.
  int64_t features;

  // Set for max alone: where to write each column's winning position.
  int32_t* argmax;

  // Set for the gradient of max alone: id p adds the columns where mask[ids[p]] == positions[p].
  const int32_t* mask;
  const int32_t* positions;
};

// out[p] is the product of the row rows.ids[p] with the row bags[p] of `by_bag`, or 0 without both.
struct DotJob {
  PoolJob rows;  // only its table and its ids
  const float* by_bag;
  int64_t num_bags;
  const int32_t* bags;
  const int32_t* argmax;  // if not null, only the columns in which it has p count
  float* out;
};

// As in cpu_kernels/_kernels.py.
enum class Rule : int32_t {
  kAssign, kSgd, kMomentum, kNesterov, kAdagrad, kRowwiseAdagrad, kAdam, kPartialRowwiseAdam,
  kLamb, kLars, kFtrl, kCount
};

struct Settings {
  float learning_rate, l2, weight_decay, eps, momentum;
  float b1, b2, one_minus_b1, one_minus_b2, correction1, correction2;
  float trust_coefficient, l1, beta, relative_gap, absolute_gap;
};

struct UpdateJob {
  Rule rule;
  Settings settings;
  Matrix table;
  float* slots[2];
  bool stochastic;
  uint32_t seed;
  const uint32_t* tags;  // what each row's rounding follows from; null for the row's number
};

struct RowLoops {
  // Writes bags [first, last). `scratch` holds one float32 row, rounded up to kScratchStep.
  // Returns whether it met an id that is neither a row nor padding.
  bool (*pool)(const PoolJob& job, int64_t first, int64_t last, float* scratch);

  // Applies the rule to rows[0, count), whose gradients are the bags of `runs`. Those have only
  // ids that are rows. `scratch` holds three float32 rows, each with kScratchStep to spare.
  void (*update)(const UpdateJob& job, const PoolJob& runs, const int32_t* rows, int64_t count,
                 float* scratch);

  void (*dots)(const DotJob& job, int64_t first, int64_t last);

  // How many floats of state a row has in one of the rule's two slots.
  int64_t (*slot_width)(Rule rule, int slot, int64_t width);
};

constexpr int64_t kScratchStep = 16;

// How this processor is best asked for rows that are far ahead.
struct Prefetching {
  bool into_l1;
  int64_t bytes_ahead;
};
extern const Prefetching prefetching;

}  // namespace jembed
