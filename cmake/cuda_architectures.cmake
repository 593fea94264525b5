# The default GPU architectures: machine code for each family that nvcc knows. PTX alone would not
# do, because a driver cannot compile the PTX of a newer toolkit than its own.
#
# One target serves its whole family: 80 also runs on Ampere's 86 and Ada's 89, 100 on 103, and 120
# on 121. Jetson modules need their own, and exist only with Arm processors.
set(wanted 75 80 90 100 120)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(wanted 75 80 87 90 100 110 120)
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code
  OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
set(chosen "")
foreach(architecture IN LISTS wanted)
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND chosen ${architecture}-real)
  endif()
endforeach()
# The newest also gets PTX, for later GPUs.
list(TRANSFORM chosen REPLACE "-real" "" AT -1)
set(CMAKE_CUDA_ARCHITECTURES "${chosen}" CACHE STRING "GPU architectures")
