// Screens a lookup's ids and offsets, as jembed/_ids/_bad_ids.py does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "machine.h"

namespace jembed {

struct Fault {
  enum Kind : int64_t { kId = 0, kOffset = 1 };
  int64_t kind, position, value, context, num_ids;
};

// An int32 or int64 vector.
class Integers {
 public:
  Integers() = default;
  Integers(const void* data, int64_t size, bool wide) : data_(data), size_(size), wide_(wide) {}

  int64_t operator[](int64_t i) const {
    return wide_ ? static_cast<const int64_t*>(data_)[i] : static_cast<const int32_t*>(data_)[i];
  }
  int64_t size() const { return size_; }
  const int32_t* if_int32() const { return wide_ ? nullptr : static_cast<const int32_t*>(data_); }

 private:
  const void* data_ = nullptr;
  int64_t size_ = 0;
  bool wide_ = false;
};

// Ids and offsets in int32, with offsets that are safe to follow. The ids may still be any number.
class Lookup {
 public:
  // `offsets` is empty if each id stands alone.
  Lookup(Integers ids, Integers offsets, int64_t num_rows, std::optional<int64_t> padding_id)
      : given_ids_(ids),
        has_bags_(offsets.size() > 0),
        num_bags_(has_bags_ ? offsets.size() - 1 : ids.size()),
        num_rows_(num_rows),
        given_padding_id_(padding_id) {
    ScreenOffsets(offsets);
    NarrowIds();
  }

  Lookup(Lookup&&) = default;  // A copy would point into the original's offsets.

  const int32_t* ids() const { return narrowed_.empty() ? given_ids_.if_int32() : narrowed_.data(); }
  const int32_t* offsets() const { return has_bags_ ? offsets_ : nullptr; }
  int64_t num_rows() const { return num_rows_; }
  int64_t num_bags() const { return num_bags_; }
  int64_t num_ids_in_bags() const { return BagStart(num_bags_); }
  int64_t BagStart(int64_t bag) const { return has_bags_ ? offsets_[bag] : bag; }

  // What padding looks like in ids().
  int64_t padding_id() const { return padding_id_; }

  // Writes the rows of the ids from `first` to `last`, counted from `first_row`, or kNoRow. Returns
  // whether it met an id that is neither a row nor padding.
  bool WriteRows(int64_t first, int64_t last, int32_t first_row, int32_t* rows) const {
    const int64_t end = std::clamp(num_ids_in_bags(), first, last);
    std::fill(rows + end, rows + last, kNoRow);
    return Loops().entries.write_rows(ids() + first, end - first, num_rows_, padding_id_, first_row,
                                      rows + first);
  }

  // Writes the bag of each id of the bags from `first` to `last`.
  void WriteBags(int32_t first, int32_t last, int32_t* bags) const {
    if (has_bags_) Loops().entries.write_bags(offsets_, first, last, bags);
    else std::iota(bags + first, bags + last, first);
  }

  // The first bad offset, or else the first bad id, which is only looked for if one was met.
  std::optional<Fault> FirstFault(bool met_stray_id) const {
    if (offset_fault_ || !met_stray_id) return offset_fault_;
    for (int64_t bag = 0; bag < num_bags(); ++bag) {
      for (int64_t position = BagStart(bag); position < BagStart(bag + 1); ++position) {
        const int64_t id = given_ids_[position];
        if ((id < 0 || id >= num_rows_) && id != given_padding_id_) {
          return Fault{Fault::kId, position, id, has_bags_ ? bag : -1, given_ids_.size()};
        }
      }
    }
    return std::nullopt;
  }

 private:
  void ScreenOffsets(Integers offsets) {
    offsets_ = offsets.if_int32();
    if (offsets.size() == 0 || (offsets_ && AreGood(offsets_, offsets.size()))) return;
    screened_.resize(offsets.size());
    offsets_ = screened_.data();
    int64_t before = 0;
    for (int64_t i = 0; i < offsets.size(); ++i) {
      const int64_t offset = offsets[i];
      if (offset < before || offset > (i == 0 ? 0 : given_ids_.size())) {
        offset_fault_ = Fault{Fault::kOffset, i, offset, before, given_ids_.size()};
        std::fill(screened_.begin() + i, screened_.end(), before);
        return;
      }
      screened_[i] = before = offset;
    }
  }

  bool AreGood(const int32_t* offsets, int64_t size) const {
    int32_t decreases = 0;
    for (int64_t i = 1; i < size; ++i) decreases |= offsets[i] < offsets[i - 1];
    return !decreases && offsets[0] == 0 && offsets[size - 1] <= given_ids_.size();
  }

  void NarrowIds() {
    if (given_ids_.if_int32()) {
      padding_id_ = given_padding_id_.value_or(kNoPadding);
      return;
    }
    padding_id_ = kNoRow;
    narrowed_.resize(given_ids_.size());
    for (int64_t i = 0; i < num_ids_in_bags(); ++i) {
      const int64_t id = given_ids_[i];
      narrowed_[i] = id == given_padding_id_ ? kNoRow : id >= 0 && id < num_rows_ ? id : kStray;
    }
  }

  static constexpr int32_t kStray = -2;

  Integers given_ids_;
  bool has_bags_;
  int64_t num_bags_, num_rows_;
  std::optional<int64_t> given_padding_id_;
  int64_t padding_id_;
  const int32_t* offsets_;
  std::vector<int32_t> narrowed_, screened_;
  std::optional<Fault> offset_fault_;
};

}  // namespace jembed
