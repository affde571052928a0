#include "machine.h"

#include <atomic>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define JEMBED_DECLARE_INSTRUCTION_SET(isa) \
  extern const RowLoops isa##_row_loops; \
  extern const EntryLoops isa##_entry_loops; \
  extern const SearchLoops isa##_search_loops; \
  extern const RandomLoops isa##_random_loops; \
  const InstructionSet isa##_loops = {#isa, isa##_row_loops, isa##_entry_loops, isa##_search_loops, \
                                      isa##_random_loops};

namespace jembed {

JEMBED_DECLARE_INSTRUCTION_SET(generic)
#if defined(JEMBED_HAS_avx2)
JEMBED_DECLARE_INSTRUCTION_SET(avx2)
#endif
#if defined(JEMBED_HAS_avx512)
JEMBED_DECLARE_INSTRUCTION_SET(avx512)
#endif

namespace {

// From the narrowest to the widest.
std::vector<const InstructionSet*> SupportedLoops() {
  std::vector<const InstructionSet*> supported = {&generic_loops};
#if defined(JEMBED_HAS_avx2)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(&avx2_loops);
#endif
#if defined(JEMBED_HAS_avx512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    supported.push_back(&avx512_loops);
  }
#endif
  return supported;
}

// Mostly L2 can wait for far more lines at once than L1, which doubles the rate of random reads.
// From Zen 5 on, L1 can wait for as many, and the rows are then nearer when they are used.
Prefetching BestPrefetching() {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 0x1A;
  unsigned signature = 0, unused;
  __builtin_cpu_init();
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
  if (__builtin_cpu_is("amd") && family >= kZen5) return {true, 16 << 10};
#endif
  return {false, 8 << 10};
}

std::atomic<const InstructionSet*> loops_in_use{SupportedLoops().back()};

#if defined(__linux__)
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack; Linux 6.1 and later

bool HugePagesAreAllowed() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

// Advice may be refused, and then the buffer is only slower.
void Advise(void* data, int64_t bytes, int advice) {
  constexpr uintptr_t kHugePage = 2 << 20;
  static const bool allowed = HugePagesAreAllowed();
  const uintptr_t start = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  if (allowed && start < end) madvise(reinterpret_cast<void*>(start), end - start, advice);
}
#endif

}  // namespace

const Prefetching prefetching = BestPrefetching();

const InstructionSet& Loops() { return *loops_in_use; }

void PrepareToWrite([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__)
  if (bytes >= (8 << 20)) Advise(data, bytes, MADV_HUGEPAGE);
#endif
}

// With small pages, nearly every row of a large table misses the TLB as well as the cache.
JEMBED_EXPORT void jembed_move_to_huge_pages([[maybe_unused]] void* data,
                                             [[maybe_unused]] int64_t bytes) {
#if defined(__linux__)
  Advise(data, bytes, MADV_HUGEPAGE);
  Advise(data, bytes, kCollapse);
#endif
}

JEMBED_EXPORT const char* jembed_instruction_set() { return Loops().name; }

// Returns whether this processor has the instruction set.
JEMBED_EXPORT bool jembed_use_instruction_set(const char* name) {
  for (const InstructionSet* loops : SupportedLoops()) {
    if (std::strcmp(loops->name, name) == 0) {
      loops_in_use = loops;
      return true;
    }
  }
  return false;
}

}  // namespace jembed
