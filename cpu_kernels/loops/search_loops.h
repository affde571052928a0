// The loop that scores rows for top-k retrieval. As row_loops.h, it has no inline functions.
#pragma once

#include <cstdint>

#include "row_loops.h"

namespace jembed {

// Up to so many queries meet a row where it lies. More meet decoded blocks of rows, in panels.
constexpr int64_t kFewQueries = 4;
constexpr int64_t kQueriesInAPanel = 16;
constexpr int64_t kRowsInASearchBlock = 48;

struct SearchJob {
  Matrix table;
  const float* bias;  // for each row; may be null
  int64_t num_queries;
  const float* queries;
  const float* panels;  // the queries as [panels, width, kQueriesInAPanel], padded with zeros
  // For each query of each panel: the score to beat. `offer` may raise it.
  const float* thresholds;
  void (*offer)(void* context, int64_t query, int64_t row, float score);
  void* context;
};

struct SearchLoops {
  // Offers each query, in their order, the rows from `first` to `last` that beat its threshold.
  // Equal rows get equal scores. `scratch` holds a block of rows, each rounded up to kScratchStep.
  void (*scan)(const SearchJob& job, int64_t first, int64_t last, float* scratch);
};

}  // namespace jembed
