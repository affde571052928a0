// XXH64 with the seed 0, written from its specification. Tables are stored by these keys, so the
// results must never change. jembed/_ids/_strings.py is the only caller.
#include <cstdint>
#include <cstring>

#include "host_exports.h"

namespace jembed {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                   kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                   kPrime5 = 0x27D4EB2F165667C5;

uint64_t Rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

uint64_t Round(uint64_t sum, uint64_t word) { return Rotate(sum + word * kPrime2, 31) * kPrime1; }

template <typename Word>
uint64_t Take(const uint8_t*& at) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  Word word;
  std::memcpy(&word, at, sizeof(word));
  at += sizeof(word);
  return word;
}

uint64_t Xxh64(const uint8_t* at, int64_t size) {
  const uint8_t* const end = at + size;
  uint64_t hash = kPrime5;
  if (size >= 32) {
    uint64_t lanes[] = {kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1};
    while (end - at >= 32) {
      for (uint64_t& lane : lanes) lane = Round(lane, Take<uint64_t>(at));
    }
    hash = Rotate(lanes[0], 1) + Rotate(lanes[1], 7) + Rotate(lanes[2], 12) + Rotate(lanes[3], 18);
    for (uint64_t lane : lanes) hash = (hash ^ Round(0, lane)) * kPrime1 + kPrime4;
  }
  hash += size;
  while (end - at >= 8) hash = Rotate(hash ^ Round(0, Take<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  if (end - at >= 4) hash = Rotate(hash ^ Take<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
  while (at < end) hash = Rotate(hash ^ Take<uint8_t>(at) * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace

// String i is data[offsets[i]:offsets[i + 1]]. Returns whether all lie within `size` bytes.
JEMBED_EXPORT bool jembed_hash_strings(const uint8_t* data, int64_t size, const int64_t* offsets,
                                       int64_t n, uint64_t* keys) {
  for (int64_t i = 0; i < n; ++i) {
    const int64_t start = offsets[i], end = offsets[i + 1];
    if (start < 0 || end < start || end > size) return false;
    keys[i] = Xxh64(data + start, end - start);
  }
  return true;
}

}  // namespace jembed
