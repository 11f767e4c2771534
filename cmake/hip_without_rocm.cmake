# Lets clang-19 compile and link HIP from Debian's own packages, where there is no ROCm installation.
# Those packages predate gfx942, so this build is a compile check. With a real ROCm this file does nothing.
if(DEFINED ENV{ROCM_PATH} OR EXISTS /opt/rocm)
  return()
endif()

find_program(ATTNCHECK_HIP_CLANG clang++-19 REQUIRED)
find_library(ATTNCHECK_HIP_RUNTIME amdhip64 REQUIRED)
file(GLOB ockl /usr/lib/*/amdgcn/bitcode/ockl.bc /usr/lib/llvm-*/lib/clang/*/amdgcn/bitcode/ockl.bc)
if(NOT ockl)
  message(FATAL_ERROR "AMD's device libraries are missing: install rocm-device-libs, or ROCm")
endif()
list(GET ockl 0 ockl)
get_filename_component(system_bitcode ${ockl} DIRECTORY)

set(root ${PROJECT_BINARY_DIR}/rocm)
file(COPY ${system_bitcode}/ DESTINATION ${root}/bitcode)
if(NOT EXISTS ${root}/bitcode/oclc_isa_version_942.bc)
  file(WRITE ${root}/isa_942.ll
    "target triple = \"amdgcn-amd-amdhsa\"\n"
    "@__oclc_ISA_version = linkonce_odr protected addrspace(4) constant i32 9402\n")
  execute_process(
    COMMAND ${ATTNCHECK_HIP_CLANG} --target=amdgcn-amd-amdhsa -nogpulib -c -emit-llvm -Xclang -disable-llvm-passes
            ${root}/isa_942.ll -o ${root}/bitcode/oclc_isa_version_942.bc
    COMMAND_ERROR_IS_FATAL ANY)
endif()

file(WRITE ${root}/lib/cmake/hip-lang/hip-lang-config.cmake
  "if(NOT TARGET hip-lang::device)\n"
  "  add_library(hip-lang::device INTERFACE IMPORTED)\n"
  "  set_target_properties(hip-lang::device PROPERTIES INTERFACE_LINK_LIBRARIES ${ATTNCHECK_HIP_RUNTIME})\n"
  "endif()\n"
  "set(_CMAKE_HIP_DEVICE_RUNTIME_TARGET hip-lang::device)\n")

set(CMAKE_HIP_COMPILER ${ATTNCHECK_HIP_CLANG})
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${root})
set(CMAKE_HIP_FLAGS_INIT "--rocm-path=/usr --rocm-device-lib-path=${root}/bitcode -mcode-object-version=4")
