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

# For sources that are slow to compile and never hot: those that instantiate JSON, CLI11 or GoogleTest.
function(compile_quickly)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# precompile(TARGET [HEADER...]), for targets that grow with every operation. Most of a small file's time goes on
# other projects' headers. Ours stay out, so that editing one rebuilds only the files that include it.
function(precompile target)
  foreach(header <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <numeric> <optional>
                 <span> <string> <variant> <vector> <fmt/core.h> ${ARGN})
    string(REPLACE ">" "$<ANGLE-R>" header ${header})
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${header}>")
  endforeach()
endfunction()
