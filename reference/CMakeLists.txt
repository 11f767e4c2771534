file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(attncheck_reference STATIC ${sources})
target_link_libraries(attncheck_reference PUBLIC attncheck_core PRIVATE Eigen3::Eigen)
target_compile_options(attncheck_reference PRIVATE -fopenmp-simd) # the pragma alone, with no runtime
target_compile_options(attncheck_reference PRIVATE ${optimize_under_sanitizers})
unity_build(attncheck_reference <Eigen/Core>)
# The innermost loops are optimized under the sanitizers too.
set_source_files_properties(exponential.cpp product.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
