// Finds each query's best rows. It knows nothing of XLA.
//
// Threads take chunks of rows in ascending order, and keep candidates of their own. Those are ranked
// by score and then by row, so the result does not depend on who took which chunk.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <limits>
#include <mutex>
#include <vector>

#include "machine.h"
#include "matrices.h"
#include "threads.h"

namespace jembed {

struct Search {
  Matrix table;
  const float* queries;
  int64_t num_queries, k;
  const float* bias;       // may be null
  const bool* is_present;  // may be null
  int64_t padding_row;
  std::vector<std::vector<int32_t>> excluded;  // if not empty, each query's rows in ascending order
};

// A better row has a larger rank. None is 0.
using Rank = uint64_t;

inline Rank RankOf(float score, int64_t row) {
  uint32_t bits;
  score += 0.0f;  // The two zeros are equal.
  std::memcpy(&bits, &score, sizeof bits);
  return Rank{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~static_cast<uint32_t>(row);
}

inline float ScoreOf(Rank rank) {
  const uint32_t high = rank >> 32, bits = high >> 31 ? high ^ 1u << 31 : ~high;
  float score;
  std::memcpy(&score, &bits, sizeof score);
  return score;
}

// Moves the best `k` to the front, with the worst of those last.
inline void KeepBest(Rank* ranks, int64_t size, int64_t k) {
  std::nth_element(ranks, ranks + k - 1, ranks + size, std::greater<>());
}

// One thread's candidates for some queries. Each has room for 2k, and is halved when that is full.
class Candidates {
 public:
  Candidates(const Search& search, int64_t first_query, int64_t count)
      : search_(search),
        first_query_(first_query),
        ranks_(Uninitialized<Rank>(count * 2 * search.k)),
        sizes_(count),
        thresholds_(count, -kInfinity) {
    thresholds_.resize(count + kQueriesInAPanel, kInfinity);
  }

  const float* thresholds() const { return thresholds_.data(); }

  static void Offer(void* context, int64_t query, int64_t row, float score) {
    Candidates& own = *static_cast<Candidates*>(context);
    const int64_t k = own.search_.k;
    if (!own.IsAllowed(query, row)) return;
    Rank* ranks = own.ranks_.get() + query * 2 * k;
    ranks[own.sizes_[query]] = RankOf(score, row);
    if (++own.sizes_[query] < 2 * k) return;
    KeepBest(ranks, 2 * k, own.sizes_[query] = k);
    own.thresholds_[query] = ScoreOf(ranks[k - 1]);  // A later row loses a tie.
  }

  // `best` has k ranks for each of the queries.
  void MergeInto(Rank* best) {
    const int64_t k = search_.k;
    for (size_t query = 0; query < sizes_.size(); ++query, best += k) {
      Rank* ranks = ranks_.get() + query * 2 * k;
      const int64_t size = std::min(sizes_[query], k);
      if (size < sizes_[query]) KeepBest(ranks, sizes_[query], k);
      std::copy_n(best, k, ranks + size);
      KeepBest(ranks, size + k, k);
      std::copy_n(ranks, k, best);
    }
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  bool IsAllowed(int64_t query, int64_t row) const {
    if (row == search_.padding_row || (search_.is_present && !search_.is_present[row])) return false;
    if (search_.excluded.empty()) return true;
    const std::vector<int32_t>& excluded = search_.excluded[first_query_ + query];
    return !std::binary_search(excluded.begin(), excluded.end(), row);
  }

  const Search& search_;
  const int64_t first_query_;
  const std::unique_ptr<Rank[]> ranks_;
  std::vector<int64_t> sizes_;
  std::vector<float> thresholds_;
};

inline AlignedFloats PanelsOf(const float* queries, int64_t count, int64_t width) {
  const int64_t padded = (count + kQueriesInAPanel - 1) / kQueriesInAPanel * kQueriesInAPanel;
  AlignedFloats panels(padded * width);
  for (int64_t query = 0; query < padded; ++query) {
    const int64_t within = query % kQueriesInAPanel;
    float* to = panels.data() + (query - within) * width + within;
    for (int64_t column = 0; column < width; ++column) {
      to[column * kQueriesInAPanel] = query < count ? queries[query * width + column] : 0;
    }
  }
  return panels;
}

// Writes k rows for each query, in ascending order, and then kNoRow if there are fewer.
inline void FindBestRows(const Search& search, int32_t* rows) {
  // A group of queries reads the table once. Its panels stay in a core's cache.
  constexpr int64_t kQueriesInAGroup = 128, kChunkBytes = 512 << 10;
  const int64_t width = search.table.width, num_rows = search.table.rows, k = search.k;
  const int64_t num_groups = (search.num_queries + kQueriesInAGroup - 1) / kQueriesInAGroup;
  const int64_t chunk = (kChunkBytes / (RowBytes(search.table) * kRowsInASearchBlock) + 1) * kRowsInASearchBlock;
  const int64_t helpers = std::min(ThreadCount(), (num_rows + chunk - 1) / chunk);
  struct Group {
    std::atomic<int64_t> next_row{0};
    std::mutex mutex;
  };
  std::vector<Group> groups(num_groups);
  std::vector<Rank> best(search.num_queries * k);

  // A group's later tasks find rows left only if there are threads to spare.
  RunTasks(helpers * num_groups, [&](int64_t task) {
    Group& group = groups[task % num_groups];
    int64_t first = group.next_row.fetch_add(chunk);
    if (first >= num_rows) return;
    const int64_t query = task % num_groups * kQueriesInAGroup;
    const int64_t count = std::min(kQueriesInAGroup, search.num_queries - query);
    const float* queries = search.queries + query * width;
    const AlignedFloats panels = PanelsOf(queries, count, width);
    const AlignedFloats scratch(kRowsInASearchBlock * (width + kScratchStep));
    Candidates candidates(search, query, count);
    const SearchJob job = {search.table, search.bias, count, queries, panels.data(),
                           candidates.thresholds(), Candidates::Offer, &candidates};
    for (; first < num_rows; first = group.next_row.fetch_add(chunk)) {
      Loops().search.scan(job, first, std::min(first + chunk, num_rows), scratch.data());
    }
    const std::lock_guard lock(group.mutex);
    candidates.MergeInto(best.data() + query * k);
  });

  RunTasks(num_groups, [&](int64_t group) {
    const int64_t end = std::min((group + 1) * kQueriesInAGroup, search.num_queries);
    for (int64_t at = group * kQueriesInAGroup * k; at < end * k; at += k) {
      std::transform(&best[at], &best[at] + k, rows + at, [](Rank rank) { return ~static_cast<uint32_t>(rank); });
      std::sort(rows + at, rows + at + k, std::less<uint32_t>());
    }
  });
}

}  // namespace jembed
