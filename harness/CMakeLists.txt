add_compile_options(${asan_by_calls})

# add_stage(FOLDER LIBRARY...): a library of the sources in one folder, and what it may use.
function(add_stage folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main.cpp$")
  add_library(attncheck_${name} STATIC ${sources})
  target_link_libraries(attncheck_${name} PUBLIC ${ARGN})
  unity_build(attncheck_${name})
endfunction()

add_stage(types attncheck_core)
add_stage(generate attncheck_types rapidcheck)
add_stage(generate/shapes attncheck_core)
add_stage(judge attncheck_types attncheck_reference)
add_stage(backend attncheck_types ${CMAKE_DL_LIBS})
add_stage(backend/worker attncheck_backend)
add_stage(check attncheck_types)
add_stage(diagnose attncheck_check)
target_compile_options(attncheck_diagnose PRIVATE -fopenmp-simd ${optimize_under_sanitizers})
add_stage(mutate attncheck_types)
add_stage(locate attncheck_check attncheck_mutate)
add_stage(baseline attncheck_ops)
set_source_files_properties(run/supports_limits.cpp run/coverage_tally.cpp run/kernel_branches.cpp
  PROPERTIES COMPILE_OPTIONS -O1) # they run after every case
add_stage(run attncheck_backend attncheck_baseline attncheck_locate attncheck_shapes)
add_stage(report attncheck_run)
add_stage(import attncheck_run)
# The only part of it that loops over elements.
set_source_files_properties(import/pages.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS -O2)

file(GLOB_RECURSE operations CONFIGURE_DEPENDS ops/*.cpp)
add_library(attncheck_ops STATIC ${operations})
target_link_libraries(attncheck_ops PUBLIC attncheck_generate attncheck_judge attncheck_diagnose)
unity_build_by_folder(attncheck_ops <rapidcheck/Random.h>)

add_executable(attncheck-worker backend/worker/main.cpp)
target_link_libraries(attncheck-worker PRIVATE attncheck_worker)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(attncheck ${cli_sources})
target_link_libraries(attncheck PRIVATE attncheck_report attncheck_import attncheck_faults CLI11::CLI11)
add_dependencies(attncheck attncheck-worker attncheck-models attncheck-processor attncheck_backends
  attncheck-cudart attncheck-emulated-gpu)
unity_build(attncheck)

file(GLOB python_sources CONFIGURE_DEPENDS python/*.cpp)
add_library(attncheck-python MODULE ${python_sources})
target_link_libraries(attncheck-python PRIVATE attncheck_report attncheck_worker)
target_link_options(attncheck-python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/python/exports.map)
add_dependencies(attncheck-python attncheck)
unity_build(attncheck-python)

foreach(target attncheck_run attncheck_report attncheck_import attncheck attncheck-python)
  target_compile_options(${target} PRIVATE ${no_optimize})
  target_compile_definitions(${target} PRIVATE ATTNCHECK_VERSION="${PROJECT_VERSION}")
endforeach()
