file(GLOB emulator_sources CONFIGURE_DEPENDS gpu/emulator/*.cpp)
add_library(attncheck_emulator STATIC ${emulator_sources})
target_compile_definitions(attncheck_emulator PUBLIC GPU_EMULATED)
target_link_libraries(attncheck_emulator PUBLIC attncheck_core PRIVATE Boost::context)
if(NOT ATTNCHECK_SANITIZE)
  target_compile_options(attncheck_emulator PRIVATE -O3)
endif()

add_custom_target(attncheck_backends)

# A module with hidden symbols: linked together, four builds of one template would collapse into one.
function(add_backend backend vendor language)
  add_subdirectory(${PROJECT_SOURCE_DIR}/optimized/backend ${backend})
endfunction()

add_backend(emu-cuda NVIDIA CXX)
add_backend(emu-hip AMD CXX)

if(ATTNCHECK_CUDA)
  add_backend(cuda NVIDIA CUDA)
  target_compile_options(attncheck-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
endif()

if(ATTNCHECK_HIP)
  add_backend(hip AMD HIP)
  target_compile_options(attncheck-hip PRIVATE "$<$<COMPILE_LANGUAGE:HIP>:-std=c++20>")
endif()
