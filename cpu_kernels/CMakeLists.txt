set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -fno-math-errno)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(Threads REQUIRED)
include_directories(.)

add_library(jembed_cpu MODULE handlers/direct_lookup.cc tasks/machine.cc tasks/threads.cc)
set_target_properties(jembed_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
target_link_libraries(jembed_cpu PRIVATE Threads::Threads)

# These are compiled as one file, since XLA's header takes as long as a handler does.
add_library(handlers OBJECT handlers/exchange_handler.cc handlers/gradient_handlers.cc
            handlers/lookup_handlers.cc handlers/random_handlers.cc handlers/search_handler.cc
            handlers/sort_handler.cc)
set_target_properties(handlers PROPERTIES UNITY_BUILD ON)
target_include_directories(handlers SYSTEM PRIVATE "${jaxlib_dir}/include")
target_link_libraries(jembed_cpu PRIVATE handlers)

# The inner loops are built for each instruction set, and machine.cc picks one at run time.
function(add_row_loops isa)
  add_library(${isa}_loops OBJECT loops/row_loops.cc loops/entry_loops.cc loops/random_loops.cc
              loops/search_loops.cc)
  target_compile_definitions(${isa}_loops PRIVATE JEMBED_ISA=${isa})
  target_compile_options(${isa}_loops PRIVATE -ffp-contract=fast ${ARGN})
  target_compile_definitions(jembed_cpu PRIVATE JEMBED_HAS_${isa})
  target_link_libraries(jembed_cpu PRIVATE ${isa}_loops)
endfunction()

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_row_loops(generic)
elseif(SKBUILD_STATE STREQUAL "editable" OR JEMBED_FOR_THIS_PROCESSOR)
  # This build stays on its machine, which runs the widest loops that it can. Only the tests run the
  # narrower ones, so those are quick to build.
  include(CheckCXXSourceRuns)
  set(supports "int main() { return !__builtin_cpu_supports")
  check_cxx_source_runs("${supports}(\"avx2\") || !__builtin_cpu_supports(\"fma\"); }" has_avx2)
  check_cxx_source_runs("${supports}(\"avx512bw\"); }" has_avx512)
  set(has_generic ON)
  set(effort "")
  foreach(isa avx512 avx2 generic)
    if(has_${isa})
      add_row_loops(${isa} ${${isa}_flags} ${effort})
      set(effort -DJEMBED_FEW_WIDTHS $<$<CONFIG:Release>:-O1>)
    endif()
  endforeach()
else()
  foreach(isa avx512 avx2 generic)
    add_row_loops(${isa} ${${isa}_flags})
  endforeach()
endif()

# The stores of offloaded tables have nothing to do with XLA, and serve tables on any device.
add_library(jembed_host MODULE host/fingerprints.cc host/host_tables.cc host/record_files.cc
            host/string_keys.cc)
target_link_libraries(jembed_host PRIVATE Threads::Threads)
set_target_properties(jembed_host PROPERTIES PREFIX "lib" SUFFIX ".so")

install(TARGETS jembed_cpu jembed_host LIBRARY DESTINATION jembed/cpu_kernels)
