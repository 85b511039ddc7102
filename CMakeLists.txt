cmake_minimum_required(VERSION 3.18)
project(unpad LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Only explicit fma() calls are fused, so that results do not depend on the tile shape.
set(common_flags -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/bindings/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)
nanobind_add_module(_native NB_STATIC ${host_sources})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE ${common_flags} -O2)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

set(codebooks ${CMAKE_CURRENT_BINARY_DIR}/generated/gguf_codebooks.h)
set(UNPAD_CODEBOOKS "" CACHE FILEPATH "What generate_codebooks.py wrote, to build without gguf")
if(UNPAD_CODEBOOKS)
  configure_file(${UNPAD_CODEBOOKS} ${codebooks} COPYONLY)
else()
  add_custom_command(OUTPUT ${codebooks} DEPENDS csrc/generate_codebooks.py
    COMMAND ${CMAKE_COMMAND} -E make_directory generated
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/csrc/generate_codebooks.py ${codebooks})
endif()
add_custom_target(codebooks DEPENDS ${codebooks})

# Kernels are compiled once per instruction set. Add the most basic set first: the linker keeps the
# first copy of a shared inline function, and that copy must run on every CPU.
function(add_kernels name base sources)
  string(TOUPPER "UNPAD_TARGET_${name};UNPAD_TARGET_${base}" macros)
  add_library(kernels_${name} STATIC ${${sources}})
  add_dependencies(kernels_${name} codebooks)
  target_include_directories(kernels_${name} PRIVATE csrc ${CMAKE_CURRENT_BINARY_DIR}/generated)
  target_compile_definitions(kernels_${name} PRIVATE UNPAD_SIMD=${name} ${macros})
  target_compile_options(kernels_${name} PRIVATE ${common_flags} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

# An extension of a base set compiles one of these, and takes the rest from other sets (isa.h).
set(integer_sources csrc/kernels/integer_matmul.cpp csrc/kernels/int16_matmul.cpp
                    csrc/kernels/attention_tile.cpp csrc/kernels/full_attention.cpp
                    csrc/kernels/roofline.cpp)
set(bf16_sources csrc/kernels/bf16_dot_matmul.cpp csrc/kernels/bf16_pair_matmul.cpp
                 csrc/kernels/roofline.cpp)
list(FILTER kernel_sources EXCLUDE REGEX bf16_dot_matmul)

# Ask the compiler for the target architecture, because a Mac may cross-compile.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" UNPAD_FOR_X86)
check_cxx_symbol_exists(__aarch64__ "" UNPAD_FOR_ARM)

add_kernels(portable portable kernel_sources)
if(UNPAD_FOR_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 avx2 kernel_sources ${avx2})
  add_kernels(avx_vnni avx2 integer_sources ${avx2} -mavxvnni)
  add_kernels(avx512 avx512 kernel_sources ${avx512})
  add_kernels(avx512_vnni avx512 integer_sources ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 avx512 bf16_sources ${avx512} -mavx512bf16)
elseif(UNPAD_FOR_ARM)
  # GCC's first scheduler hoists the float microkernel's loads, and spills its accumulators.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(neon neon kernel_sources ${neon})
  add_kernels(neon_dot neon integer_sources -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm neon integer_sources -march=armv8.2-a+dotprod+i8mm)
  add_kernels(neon_bf16 neon bf16_sources ${neon} -march=armv8.2-a+bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION unpad)
