file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(attncheck_core STATIC ${sources})
target_include_directories(attncheck_core PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(attncheck_core PUBLIC attncheck_cpu_options fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
set_source_files_properties(case_file.cpp safetensors.cpp PROPERTIES COMPILE_OPTIONS ${no_optimize} SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(tensor.cpp PROPERTIES COMPILE_OPTIONS ${optimize_under_sanitizers} SKIP_PRECOMPILE_HEADERS ON)
unity_build(attncheck_core)

# Every program that is built with attncheck_cpu_options first checks its processor.
add_library(attncheck_processor_check OBJECT processor_check.c)
target_compile_definitions(attncheck_processor_check PRIVATE ATTNCHECK_IN_PROGRAM)
target_sources(attncheck_cpu_options INTERFACE
  "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:$<TARGET_OBJECTS:attncheck_processor_check>>")
add_library(attncheck-processor MODULE processor_check.c)
