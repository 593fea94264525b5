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

unpool_library(unpool EXPORTS "unpool_*")
install(FILES include/unpool.h DESTINATION include)
