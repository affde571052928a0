// What the kernels ask of the processor and the operating system.
#pragma once

#include <cstdint>

#include "loops/entry_loops.h"
#include "loops/random_loops.h"
#include "loops/row_loops.h"
#include "loops/search_loops.h"

#define JEMBED_EXPORT extern "C" __attribute__((visibility("default")))

namespace jembed {

struct InstructionSet {
  const char* name;
  const RowLoops& rows;
  const EntryLoops& entries;
  const SearchLoops& search;
  const RandomLoops& random;
};

// The loops for the instruction set in use: at first, the widest that this processor has.
const InstructionSet& Loops();

// A large result is often freshly mapped, and most of its cost is then page faults. This asks that
// its pages be huge ones.
void PrepareToWrite(void* data, int64_t bytes);

}  // namespace jembed
