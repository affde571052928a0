// CRC-32C, by the processor's own instruction where it has one.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace jembed {

inline uint32_t CrcByTable(uint32_t crc, const uint8_t* data, int64_t size) {
  static const auto table = [] {
    std::array<uint32_t, 256> made;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) made[byte] = made[byte] >> 1 ^ (made[byte] & 1) * 0x82F63B78;
    }
    return made;
  }();
  for (int64_t i = 0; i < size; ++i) crc = crc >> 8 ^ table[(crc ^ data[i]) & 255];
  return crc;
}

#if defined(__x86_64__) || defined(__ARM_FEATURE_CRC32)
#if defined(__x86_64__)
[[gnu::target("sse4.2")]]
#endif
inline uint32_t CrcByInstruction(uint32_t crc, const uint8_t* data, int64_t size) {
  for (uint64_t word; size >= 8; data += 8, size -= 8) {
    std::memcpy(&word, data, 8);
#if defined(__x86_64__)
    crc = _mm_crc32_u64(crc, word);
#else
    crc = __crc32cd(crc, word);
#endif
  }
  return CrcByTable(crc, data, size);
}
#endif

inline uint32_t Crc32c(const uint8_t* data, int64_t size) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) return ~CrcByInstruction(~0u, data, size);
#elif defined(__ARM_FEATURE_CRC32)
  return ~CrcByInstruction(~0u, data, size);
#endif
  return ~CrcByTable(~0u, data, size);
}

}  // namespace jembed
