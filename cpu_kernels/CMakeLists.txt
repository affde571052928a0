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

add_library(jembed_cpu MODULE direct_lookup.cc exchange_handler.cc gradient_handlers.cc
            lookup_handlers.cc machine.cc sort_handler.cc threads.cc)
set_target_properties(jembed_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
target_include_directories(jembed_cpu SYSTEM PRIVATE "${jaxlib_dir}/include")
target_link_libraries(jembed_cpu PRIVATE Threads::Threads)

# The inner loops are built for each instruction set, and machine.cc picks one at run time.
function(add_row_loops isa)
  add_library(${isa}_loops OBJECT row_loops.cc)
  target_compile_definitions(${isa}_loops PRIVATE JEMBED_ISA=${isa})
  target_compile_options(${isa}_loops PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(jembed_cpu PRIVATE ${isa}_loops)
endfunction()

add_row_loops(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(jembed_cpu PRIVATE JEMBED_HAS_X86_LOOPS)
  add_row_loops(avx2 -mavx2 -mfma -mf16c)
  add_row_loops(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()

# The stores of offloaded tables have nothing to do with XLA, and serve tables on any device.
add_library(jembed_host MODULE fingerprints.cc host_tables.cc record_files.cc string_keys.cc)
target_link_libraries(jembed_host PRIVATE Threads::Threads)
set_target_properties(jembed_host PROPERTIES PREFIX "lib" SUFFIX ".so")

install(TARGETS jembed_cpu jembed_host LIBRARY DESTINATION jembed/cpu_kernels)
