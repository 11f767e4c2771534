# The lists of models, which both the program and the models' backend read.
add_library(attncheck_catalogue STATIC catalogue.cpp correct.cpp correct_forms.cpp planted.cpp planted_forms.cpp)
target_link_libraries(attncheck_catalogue PUBLIC attncheck_core)
target_compile_options(attncheck_catalogue PRIVATE ${no_optimize})
unity_build(attncheck_catalogue)

add_library(attncheck_faults STATIC conventional.cpp search.cpp)
target_link_libraries(attncheck_faults PUBLIC attncheck_catalogue attncheck_run)
unity_build(attncheck_faults)

file(GLOB model_sources CONFIGURE_DEPENDS models/*.cpp)
add_library(attncheck-models MODULE ${model_sources})
target_link_libraries(attncheck-models PRIVATE attncheck_catalogue attncheck_reference)
target_link_options(attncheck-models PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/optimized/backend/exports.map)
unity_build(attncheck-models <random>)
