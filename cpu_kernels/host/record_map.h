// Records by key, in host memory: a KeyIndex over one slab for each length that records have.
#pragma once

#include <vector>

#include "host_threads.h"
#include "key_index.h"

namespace jembed {

struct Marks {
  int64_t key;
  bool is_changed;  // since it was last handed to the tier below
  bool is_recent;
  bool is_gap;
} __attribute__((packed));

// Entries of one length. A new one fills a gap, since a full tier loses as many as it gains. Gaps
// are closed once there are many, so memory follows the number of entries down as well.
class Slab {
 public:
  explicit Slab(int32_t length) : length_(length), stride_((sizeof(Marks) + length + 3) & ~3) {
    while ((stride_ << shift_) < kChunkBytes) ++shift_;
  }
  int32_t length() const { return length_; }
  int64_t size() const { return end_ - gaps_.size(); }
  int64_t end() const { return end_; }
  int64_t stride() const { return stride_; }

  uint8_t* Record(int64_t row) const {
    return chunks_[row >> shift_].data() + (row & ((int64_t{1} << shift_) - 1)) * stride_;
  }
  Marks& MarksOf(int64_t row) const { return *reinterpret_cast<Marks*>(Record(row) + length_); }

  [[gnu::always_inline]] void Prefetch(int64_t row) const {
    const uint8_t* record = Record(row);
    for (int64_t at = 0; at < std::min<int64_t>(stride_ + 63, 1024); at += 64) {
      __builtin_prefetch(record + at);
    }
  }

  int64_t Append() {
    if (!gaps_.empty()) {
      const int64_t row = gaps_.back();
      gaps_.pop_back();
      if (gaps_.size() >= kGapsAhead) Prefetch(gaps_[gaps_.size() - kGapsAhead]);
      return row;
    }
    if (end_ >> shift_ == static_cast<int64_t>(chunks_.size())) {
      chunks_.emplace_back(stride_ << shift_);
    }
    return end_++;
  }

  // After this, Remove does not allocate.
  void MakeRoomForGap() {
    if (gaps_.size() == gaps_.capacity()) gaps_.reserve(2 * gaps_.size() + 64);
  }

  void Remove(int64_t row) {
    gaps_.push_back(row);
    MarksOf(row).is_gap = true;
  }

  // The last entries fill the gaps. Calls moved(key, row) for each of those.
  template <typename Moved>
  void CloseGapsIfMany(const Moved& moved) {
    if (static_cast<int64_t>(gaps_.size()) <= end_ / 16) return;
    const int64_t new_end = size();
    for (const int64_t gap : gaps_) {
      if (gap >= new_end) continue;
      while (MarksOf(--end_).is_gap) {
      }
      std::memcpy(Record(gap), Record(end_), stride_);
      moved(MarksOf(gap).key, gap);
    }
    end_ = new_end;
    gaps_ = std::vector<int64_t>();
    // One spare chunk stays, so that a size that hovers at a boundary maps nothing anew.
    while (static_cast<int64_t>(chunks_.size()) > (end_ >> shift_) + 2) chunks_.pop_back();
  }

 private:
  static constexpr int64_t kChunkBytes = 16 << 20;
  static constexpr size_t kGapsAhead = 8;

  int32_t length_;
  int64_t stride_;
  int shift_ = 0;
  int64_t end_ = 0;
  std::vector<int64_t> gaps_;
  std::vector<Pages> chunks_;
};

// A batch of records is a matrix of `width` bytes a row, with a length for each. A length of 0
// stands for no record.
class RecordMap {
 public:
  int64_t size() const { return index_.size(); }

  int64_t bytes() const {
    int64_t bytes = index_.bytes();
    for (const Slab& slab : slabs_) bytes += slab.size() * slab.stride();
    return bytes;
  }

  int64_t Count(int64_t longer_than) const {
    int64_t count = 0;
    for (const Slab& slab : slabs_) count += slab.length() > longer_than ? slab.size() : 0;
    return count;
  }

  void Get(const int64_t* keys, int64_t n, uint8_t* data, int64_t width, int32_t* lengths,
           bool is_use) {
    ForEachOnThreads(keys, n, width, [&](int64_t i, int64_t place) {
      lengths[i] = 0;
      if (place == kAbsent) return;
      const Slab& slab = SlabOf(place);
      lengths[i] = std::min<int64_t>(slab.length(), width);
      std::memcpy(data + i * width, slab.Record(RowOf(place)), lengths[i]);
      if (is_use) slab.MarksOf(RowOf(place)).is_recent = true;
    });
  }

  void Put(const int64_t* keys, int64_t n, const uint8_t* data, int64_t width,
           const int32_t* lengths, bool is_change) {
    const auto write = [&](int64_t i, int64_t place, bool is_known) {
      const Slab& slab = SlabOf(place);
      std::memcpy(slab.Record(RowOf(place)), data + i * width, lengths[i]);
      slab.MarksOf(RowOf(place)) = {keys[i], is_change, is_known, false};
    };
    // Records that keep their length change no index and no slab's size, so threads can write them.
    std::vector<uint8_t> is_done(n);
    ForEachOnThreads(keys, n, width, [&](int64_t i, int64_t place) {
      is_done[i] = (place == kAbsent ? 0 : SlabOf(place).length()) == lengths[i];
      if (is_done[i] && place != kAbsent) write(i, place, true);
    });
    for (int64_t i = 0; i < n; ++i) {
      if (is_done[i]) continue;
      if (i + kKeysAhead < n) index_.PrefetchToChange(keys[i + kKeysAhead]);
      const int64_t old_place = index_.Find(keys[i]);
      if (old_place != kAbsent) SlabOf(old_place).MakeRoomForGap();
      if (lengths[i]) write(i, Append(keys[i], lengths[i]), old_place != kAbsent);
      if (old_place != kAbsent) SlabOf(old_place).Remove(RowOf(old_place));
      if (!lengths[i]) index_.Erase(keys[i]);
    }
    for (size_t number = 0; number < slabs_.size(); ++number) {
      slabs_[number].CloseGapsIfMany(
          [&](int64_t key, int64_t row) { index_.Set(key, number << kRowBits | row); });
    }
    index_.Shrink();
  }

  // Writes the keys of all the records, or of the changed ones. Returns their number.
  int64_t Keys(bool only_changed, int64_t* keys) const {
    int64_t n = 0;
    for (const Slab& slab : slabs_) {
      for (int64_t row = 0; row < slab.end(); ++row) {
        const Marks& marks = slab.MarksOf(row);
        if (!marks.is_gap && (marks.is_changed || !only_changed)) keys[n++] = marks.key;
      }
    }
    return n;
  }

  // CLOCK: names up to `limit` records that were not used lately, until they add up to `bytes`.
  // It stops after one turn, so that none is named twice.
  int64_t Coldest(int64_t bytes, int64_t limit, int64_t* keys, bool* is_changed) {
    int64_t n = 0;
    for (int64_t left = size(); left > 0 && bytes > 0 && n < limit;) {
      while (hand_row_ >= slabs_[hand_slab_].end()) {
        hand_slab_ = (hand_slab_ + 1) % slabs_.size();
        hand_row_ = 0;
      }
      const Slab& slab = slabs_[hand_slab_];
      if (hand_row_ + kKeysAhead < slab.end()) {
        __builtin_prefetch(&slab.MarksOf(hand_row_ + kKeysAhead));
      }
      Marks& marks = slab.MarksOf(hand_row_++);
      if (marks.is_gap) continue;
      --left;
      if (!marks.is_recent) {
        keys[n] = marks.key;
        is_changed[n++] = marks.is_changed;
        bytes -= slab.stride();
      }
      marks.is_recent = false;
    }
    return n;
  }

 private:
  static constexpr int kRowBits = 48;
  static int64_t RowOf(int64_t place) { return place & ((int64_t{1} << kRowBits) - 1); }
  Slab& SlabOf(int64_t place) { return slabs_[place >> kRowBits]; }

  // Calls visit(i, place) with the index's entries and the records fetched ahead.
  template <typename Visit>
  void ForEachOnThreads(const int64_t* keys, int64_t n, int64_t width, const Visit& visit) {
    constexpr int64_t kGroup = 1024, kRecordsAhead = 8, kBytesForAThread = 4 << 20;
    InParts(n, kBytesForAThread / (width + 64) + 1, [&](int64_t first, int64_t end) {
      int64_t places[kGroup];
      for (int64_t start = first; start < end; start += kGroup) {
        const int64_t count = std::min(kGroup, end - start);
        index_.FindEach(keys + start, count, places);
        for (int64_t i = -kRecordsAhead; i < count; ++i) {
          const int64_t ahead = i + kRecordsAhead < count ? places[i + kRecordsAhead] : kAbsent;
          if (ahead != kAbsent) SlabOf(ahead).Prefetch(RowOf(ahead));
          if (i >= 0) visit(start + i, places[i]);
        }
      }
    });
  }

  // All that can run out of memory comes first, so that a failure changes nothing.
  int64_t Append(int64_t key, int32_t length) {
    size_t number = 0;
    while (number < slabs_.size() && slabs_[number].length() != length) ++number;
    if (number == slabs_.size()) slabs_.emplace_back(length);
    index_.Reserve(index_.size() + 1);
    const int64_t place = static_cast<int64_t>(number) << kRowBits | slabs_[number].Append();
    index_.Set(key, place);
    return place;
  }

  KeyIndex index_;
  std::vector<Slab> slabs_;
  size_t hand_slab_ = 0;
  int64_t hand_row_ = 0;
};

}  // namespace jembed
