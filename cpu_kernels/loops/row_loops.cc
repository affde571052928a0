// Compiled once for each instruction set, which JEMBED_ISA names.
#include "row_loops.h"

#include "dot_loops.h"
#include "pool_loops.h"
#include "update_loops.h"

#define JEMBED_DEFINE_LOOPS(isa) const RowLoops isa##_loops = {#isa, Pool, Update<>, Dots, SlotWidthOf}
#define JEMBED_EXPAND_AND_DEFINE_LOOPS(isa) JEMBED_DEFINE_LOOPS(isa)

namespace jembed {
JEMBED_EXPAND_AND_DEFINE_LOOPS(JEMBED_ISA);
}
