cmake_minimum_required(VERSION 3.22)
project(unpool LANGUAGES CXX)

option(UNPOOL_CUDA "Build the CUDA kernels where nvcc is found" ON)
option(UNPOOL_ONNXRUNTIME "Build the ONNX Runtime library, fetching its header if need be" ON)
option(UNPOOL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

if(UNPOOL_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(UNPOOL_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    include(cmake/cuda_architectures.cmake)
  endif()
  enable_language(CUDA)
else()
  set(UNPOOL_CUDA OFF)
  message(WARNING "unpool: no nvcc in use, so only the CPU kernels are built")
endif()

if(UNPOOL_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-g;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

set(UNPOOL_FAULT_EXPORTS
  unpool_take_fault unpool_create_watch unpool_destroy_watch unpool_use_watch)

# A self-contained shared library: the kernels, the given sources, and only the given exports.
function(unpool_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;EXPORTS")
  add_library(${name} SHARED ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE unpool_kernels ${CMAKE_DL_LIBS})
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${arg_EXPORTS}; local: *; };\n")
  # With -Bsymbolic each library calls its own copy of the kernels. It is never unloaded (nodelete),
  # because registries keep its objects and a GPU may still write its fault slots.
  target_link_options(${name} PRIVATE
    LINKER:--version-script=${script},-Bsymbolic,-z,nodelete,--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${script})
  install(TARGETS ${name} LIBRARY DESTINATION lib)
endfunction()

add_subdirectory(kernels)
if(UNPOOL_ONNXRUNTIME)
  add_subdirectory(onnx_ops)
endif()
add_subdirectory(plugins)
