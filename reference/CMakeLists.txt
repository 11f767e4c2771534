file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(attncheck_reference STATIC ${sources})
target_link_libraries(attncheck_reference PUBLIC attncheck_core Threads::Threads PRIVATE Eigen3::Eigen)
precompile(attncheck_reference <Eigen/Core>)
