file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(attncheck_core STATIC ${sources})
target_include_directories(attncheck_core PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(attncheck_core PUBLIC attncheck_cpu_options fmt::fmt nlohmann_json::nlohmann_json)
