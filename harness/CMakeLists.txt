file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/harness/(cli|worker)/")
add_library(attncheck_harness STATIC ${sources})
target_link_libraries(attncheck_harness PUBLIC attncheck_reference rapidcheck)
precompile(attncheck_harness <rapidcheck/Random.h>)

file(GLOB worker_sources CONFIGURE_DEPENDS worker/*.cpp)
add_executable(attncheck-worker ${worker_sources})
target_link_libraries(attncheck-worker PRIVATE attncheck_harness ${CMAKE_DL_LIBS})

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp cli/*.c)
add_executable(attncheck ${cli_sources})
target_link_libraries(attncheck PRIVATE attncheck_harness CLI11::CLI11)
add_dependencies(attncheck attncheck-worker attncheck_backends)

compile_quickly(${cli_sources} contract.cpp domain.cpp placement.cpp report.cpp trial.cpp)
set_source_files_properties(cli/main.cpp report.cpp PROPERTIES COMPILE_DEFINITIONS ATTNCHECK_VERSION="${PROJECT_VERSION}")
