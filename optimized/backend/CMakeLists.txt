# Entered once for each backend, because CMake keeps a source file's language by directory.
# The caller sets `backend`, `vendor` (NVIDIA or AMD) and `language` (CXX for an emulator), and may set `kernels`.
set(target attncheck-${backend})
if(NOT kernels)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/optimized/*.cu)
endif()
if(language STREQUAL "CXX")
  list(FILTER kernels EXCLUDE REGEX "runtime_device")
endif()
join_kernels(kernels ${language})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE ${language})

add_library(${target} MODULE ${PROJECT_SOURCE_DIR}/optimized/backend/backend.cpp ${kernels})
target_compile_definitions(${target} PRIVATE GPU_${vendor})
target_link_libraries(${target} PRIVATE attncheck_kernel_common)
target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(language STREQUAL "CXX")
  target_link_libraries(${target} PRIVATE attncheck_gpu_emulated)
endif()
