// What the kernels ask of the processor and the operating system.
#pragma once

#include <cstdint>

#include "row_loops.h"

#define JEMBED_EXPORT extern "C" __attribute__((visibility("default")))

namespace jembed {

// The loops for the instruction set in use: at first, the widest that this processor has.
const RowLoops& Loops();

// Asks that the pages of a large buffer be huge ones when they are first touched.
void AdviseHugePages(void* data, int64_t bytes);

}  // namespace jembed
