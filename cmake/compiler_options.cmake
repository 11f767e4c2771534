# Options for host code. attncheck_cpu_options stands apart, for the one file that must run on any processor.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  # GCC 12 raises these falsely, inside Eigen and std::string.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict>"
  "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${ATTNCHECK_WERROR}>>:-Werror>")

add_library(attncheck_cpu_options INTERFACE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(attncheck_cpu_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-mavx2;-mfma;-mf16c>")
endif()

if(ATTNCHECK_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1") # compiles twice as fast as -O1
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

if(ATTNCHECK_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# For code that is seldom hot. ASan then makes the same checks by calls, which GCC compiles a sixth faster.
set(asan_by_calls "$<$<AND:$<BOOL:${ATTNCHECK_SANITIZE}>,$<CXX_COMPILER_ID:GNU>>:--param=asan-instrumentation-with-call-threshold=0>")

# For code that is slow to compile and never hot: what instantiates JSON, CLI11 or GoogleTest. With the
# sanitizers, -O0 leaves more code to instrument, and so saves no time.
set(no_optimize "$<IF:$<BOOL:${ATTNCHECK_SANITIZE}>,${asan_by_calls},-O0>")

# For hot code that is built of tiny functions, which the sanitizers' -Og would not inline.
set(optimize_under_sanitizers "$<$<BOOL:${ATTNCHECK_SANITIZE}>:-O1>")

# precompile(TARGET [HEADER...]). Most of a small file's time goes on other projects' headers. Ours stay out, so
# that editing one rebuilds only the files that include it.
function(precompile target)
  foreach(header <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <numeric> <optional>
                 <span> <string> <variant> <vector> <fmt/core.h> ${ARGN})
    string(REPLACE ">" "$<ANGLE-R>" header ${header})
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${header}>")
  endforeach()
endfunction()

# unity_build(TARGET [HEADER...]) compiles a dozen sources as one unit, so their private names must differ.
# With ATTNCHECK_UNITY off, it precompiles the headers.
function(unity_build target)
  if(ATTNCHECK_UNITY)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  else()
    precompile(${target} ${ARGN})
  endif()
endfunction()

# The same with a unit for each folder, for targets in which names repeat from one group to the next.
function(unity_build_by_folder target)
  unity_build(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# join_kernels(LIST LANGUAGE) replaces the kernel sources in the variable LIST by one unit for each folder, so the
# private names in a folder must differ. A device compiler spends most of a small file's time on the host's headers,
# which it reads again for each architecture. The emulators are joined only under the sanitizers: their speed rests on
# inlining, which GCC limits for each unit. CMake's own unity build has no CUDA before 3.31, and no HIP.
function(join_kernels list language)
  if(NOT ATTNCHECK_UNITY OR (language STREQUAL "CXX" AND NOT ATTNCHECK_SANITIZE))
    return()
  endif()
  set(groups)
  foreach(source ${${list}})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    list(APPEND groups ${group})
    string(APPEND includes_of_${group} "#include \"${source}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES groups)
  set(units)
  foreach(group ${groups})
    file(CONFIGURE OUTPUT unity_${group}.cu CONTENT "${includes_of_${group}}" @ONLY)
    list(APPEND units ${CMAKE_CURRENT_BINARY_DIR}/unity_${group}.cu)
  endforeach()
  set(${list} ${units} PARENT_SCOPE)
endfunction()
