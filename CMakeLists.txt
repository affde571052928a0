cmake_minimum_required(VERSION 3.19)
project(jembed LANGUAGES NONE)

# Without a compiler jembed still installs, and says at first use that it runs on XLA.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(CMAKE_CXX_COMPILER AND CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND NOT WIN32)
  add_subdirectory(cpu_kernels)
else()
  message(WARNING "Found neither GCC nor Clang, so jembed's CPU kernels are not built.")
endif()
