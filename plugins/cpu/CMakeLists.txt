cmake_minimum_required(VERSION 3.18...4.0)
project(opdock_cpu LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "opdock-cpu needs GCC or Clang, on Linux or macOS. Without it, opdock runs its references.")
endif()

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# The same sources make one library for each instruction set. A process loads one, so no code can leak between them.
function(add_kernels name lanes)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "kernels_" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 7)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE OPDOCK_LANES=${lanes})
  target_compile_options(${name} PRIVATE -O2 -Wall -Wextra -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION opdock_cpu)
endfunction()

add_kernels(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # These are the extensions that torch's own AVX2 and AVX512 kernels need.
  add_kernels(avx2 8 -mavx2 -mfma)
  add_kernels(avx512 16 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
endif()
