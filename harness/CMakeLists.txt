file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/harness/(cli|worker|python|faults/models)/[^/]*$")
add_library(attncheck_harness STATIC ${sources})
target_link_libraries(attncheck_harness PUBLIC attncheck_reference rapidcheck ${CMAKE_DL_LIBS})
precompile(attncheck_harness <rapidcheck/Random.h>)

file(GLOB worker_sources CONFIGURE_DEPENDS worker/*.cpp)
list(FILTER worker_sources EXCLUDE REGEX "/main.cpp$")
add_library(attncheck_worker STATIC ${worker_sources})
target_link_libraries(attncheck_worker PUBLIC attncheck_harness)
add_executable(attncheck-worker worker/main.cpp)
target_link_libraries(attncheck-worker PRIVATE attncheck_worker)

file(GLOB model_sources CONFIGURE_DEPENDS faults/models/*.cpp)
add_library(attncheck-models MODULE ${model_sources})
target_link_libraries(attncheck-models PRIVATE attncheck_harness)
target_link_options(attncheck-models PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/optimized/backend/exports.map)
precompile(attncheck-models <random>)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp cli/*.c)
add_executable(attncheck ${cli_sources})
target_link_libraries(attncheck PRIVATE attncheck_harness CLI11::CLI11)
add_dependencies(attncheck attncheck-worker attncheck-models attncheck_backends)

file(GLOB python_sources CONFIGURE_DEPENDS python/*.cpp)
add_library(attncheck-python MODULE ${python_sources})
target_link_libraries(attncheck-python PRIVATE attncheck_worker)
target_link_options(attncheck-python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/python/exports.map)
add_dependencies(attncheck-python attncheck)

compile_quickly(faults/correct.cpp faults/planted.cpp)
compile_quickly(${cli_sources} ${python_sources} comparison.cpp contract.cpp domain.cpp placement.cpp report.cpp trial.cpp
  diagnosis/contracts.cpp html_report.cpp known_failures.cpp)
set_source_files_properties(cli/main.cpp report.cpp PROPERTIES COMPILE_DEFINITIONS ATTNCHECK_VERSION="${PROJECT_VERSION}")
