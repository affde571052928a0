// Compiled once for each instruction set, which JEMBED_ISA names.
#include "row_loops.h"

#include "dot_loops.h"
#include "pool_loops.h"
#include "update_loops.h"

namespace jembed {
JEMBED_DEFINE_LOOPS(RowLoops, row) = {Pool, Update<>, Dots, SlotWidthOf};
}
