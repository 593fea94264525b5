set(unpacked ${CMAKE_BINARY_DIR}/onnxruntime)
set(search onnxruntime_c_api.h
  HINTS ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} ${unpacked}
  PATH_SUFFIXES onnxruntime include include/onnxruntime include/onnxruntime/core/session)
find_path(ONNXRUNTIME_INCLUDE_DIR ${search})
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  find_package(Python COMPONENTS Interpreter)
  if(Python_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/onnxruntime_headers.py ${unpacked})
    find_path(ONNXRUNTIME_INCLUDE_DIR ${search})
  endif()
endif()
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(WARNING "unpool: libunpool_ort.so is skipped, as onnxruntime_c_api.h was not found. Set "
                  "ONNXRUNTIME_ROOT, or install py-rattler so that the build can download it.")
  return()
endif()

unpool_library(unpool_ort SOURCES custom_ops.cpp shape_inference.cpp
  EXPORTS RegisterCustomOps ${UNPOOL_FAULT_EXPORTS})
target_include_directories(unpool_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
