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

# A multiply-add is fused only where the source says so: bits must not depend on tile shapes.
set(common_flags -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/bindings/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)
nanobind_add_module(_native NB_STATIC ${host_sources})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE ${common_flags} -O2)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Kernels are compiled once per instruction set. Keep the weakest first: of an inline function
# that several objects share, the linker takes the first copy.
function(add_kernels name)
  string(TOUPPER ${name} macro)
  add_library(kernels_${name} STATIC ${kernel_sources})
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE UNPAD_TARGET_${macro})
  target_compile_options(kernels_${name} PRIVATE ${common_flags} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE UNPAD_X86)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION unpad)
