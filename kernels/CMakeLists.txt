file(GLOB sources CONFIGURE_DEPENDS core/*.cpp cpu/*.cpp ops/*.cpp)
file(GLOB shared_sources CONFIGURE_DEPENDS ops/*.cu)
if(UNPOOL_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cpp cudnn/*.cpp)
  string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
else()
  set_source_files_properties(${shared_sources} PROPERTIES LANGUAGE CXX)
endif()

find_package(Threads REQUIRED)
add_library(unpool_kernels OBJECT ${cuda_sources} ${shared_sources} ${sources})
target_include_directories(unpool_kernels PUBLIC include PRIVATE .)
target_link_libraries(unpool_kernels PUBLIC Threads::Threads)
target_compile_definitions(unpool_kernels PRIVATE
  UNPOOL_CUDA=$<BOOL:${UNPOOL_CUDA}> UNPOOL_CUDA_ARCHITECTURES="${architectures}")
target_compile_options(unpool_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# Saved engines are used only by a build that describes layers to cuDNN in the same way.
set(cudnn_sources core/convolution_job.h cudnn/graph.h cudnn/graph.cpp cudnn/saved_choices.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cudnn_sources})
foreach(source ${cudnn_sources})
  file(READ ${source} text)
  string(SHA1 cudnn_sources_hash "${cudnn_sources_hash}${text}")
endforeach()
set_source_files_properties(cudnn/saved_choices.cpp PROPERTIES
  COMPILE_DEFINITIONS UNPOOL_CUDNN_SOURCES_HASH="${cudnn_sources_hash}")

unpool_library(unpool EXPORTS "unpool_*")
install(FILES include/unpool.h DESTINATION include)
