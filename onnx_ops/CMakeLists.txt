set(unpacked ${CMAKE_BINARY_DIR}/onnxruntime)
set(search onnxruntime_c_api.h
  HINTS ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} ${unpacked}
  PATH_SUFFIXES onnxruntime include include/onnxruntime include/onnxruntime/core/session)
find_path(ONNXRUNTIME_INCLUDE_DIR ${search})
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/onnxruntime_headers.py ${unpacked})
  find_path(ONNXRUNTIME_INCLUDE_DIR ${search})
endif()
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(FATAL_ERROR "unpool: no onnxruntime_c_api.h. Set ONNXRUNTIME_ROOT, or install py-rattler "
                      "so that the build can take the header from conda-forge.")
endif()

unpool_library(unpool_ort SOURCES custom_ops.cpp shape_inference.cpp
  EXPORTS RegisterCustomOps unpool_take_fault)
target_include_directories(unpool_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
