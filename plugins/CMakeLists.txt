option(UNPOOL_TEST_HOST "Build the host that tests the TensorRT plugins without TensorRT" OFF)

# tensorrt-rtx's parser opens libtensorrt_rtx.so, which its wheel lacks, and aborts. This empty
# library answers to that name and forwards to libtensorrt_rtx.so.1, for which a stub stands in
# while linking. The Python plugin needs it too, so it is built without TensorRT's headers.
set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
file(CONFIGURE OUTPUT ${empty} CONTENT "")
add_library(unpool_rtx_stub SHARED ${empty})
add_library(unpool_rtx_alias SHARED ${empty})
set_target_properties(unpool_rtx_stub unpool_rtx_alias PROPERTIES NO_SONAME ON SKIP_BUILD_RPATH ON)
target_link_options(unpool_rtx_stub PRIVATE LINKER:-soname,libtensorrt_rtx.so.1)
target_link_options(unpool_rtx_alias PRIVATE LINKER:-soname,libtensorrt_rtx.so,--no-as-needed)
target_link_libraries(unpool_rtx_alias PRIVATE unpool_rtx_stub)
install(TARGETS unpool_rtx_alias LIBRARY DESTINATION lib)

find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h
  HINTS ${TENSORRT_ROOT} $ENV{TENSORRT_ROOT} PATH_SUFFIXES include)
find_package(CUDAToolkit QUIET)
if(NOT TENSORRT_INCLUDE_DIR OR NOT CUDAToolkit_FOUND)
  message(STATUS "unpool: libunpool_trt.so is skipped, as it needs the headers of TensorRT (set "
                 "TENSORRT_ROOT) and of the CUDA toolkit. The Python plugin takes its place.")
  return()
endif()
file(STRINGS ${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h has_v3 REGEX "IPluginV3OneBuild")
if(NOT has_v3)
  message(STATUS "unpool: libunpool_trt.so is skipped, as the headers in ${TENSORRT_INCLUDE_DIR} "
                 "are older than TensorRT 10. The Python plugin takes its place.")
  return()
endif()

add_library(unpool_plugin OBJECT creator.cpp errors.cpp fields.cpp plugin.cpp)
target_include_directories(unpool_plugin PUBLIC . ../kernels/include)
target_include_directories(unpool_plugin SYSTEM PUBLIC
  ${TENSORRT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(unpool_plugin PUBLIC -Wall -Wno-deprecated-declarations)

unpool_library(unpool_trt SOURCES library.cpp
  EXPORTS getCreators setLoggerFinder ${UNPOOL_FAULT_EXPORTS} unpool_trt_take_error)
target_link_libraries(unpool_trt PRIVATE unpool_plugin)
# Where pip puts TensorRT, seen from site-packages/unpool/lib.
set_target_properties(unpool_trt PROPERTIES
  INSTALL_RPATH "$ORIGIN/../../tensorrt_libs;$ORIGIN/../../tensorrt_rtx_libs")

if(UNPOOL_TEST_HOST)
  add_library(unpool_trt_host SHARED ../tests/helpers/plugin_host.cpp)
  target_link_libraries(unpool_trt_host PRIVATE unpool_plugin unpool)
  target_link_options(unpool_trt_host PRIVATE LINKER:--wrap=unpool_run,-Bsymbolic)
  set_target_properties(unpool_trt_host PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS unpool_trt_host LIBRARY DESTINATION lib)
endif()
