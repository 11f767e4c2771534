add_library(attncheck_ptx_forms STATIC probe/comparison.cpp probe/form_kernel.cpp probe/forms.cpp probe/operands.cpp)
target_link_libraries(attncheck_ptx_forms PUBLIC attncheck_emulator_ptx)
unity_build(attncheck_ptx_forms)

add_executable(attncheck-ptx-probe probe/card.cpp probe/main.cpp)
target_link_libraries(attncheck-ptx-probe PRIVATE attncheck_ptx_forms ${CMAKE_DL_LIBS})
add_dependencies(attncheck-emulator-tests attncheck-ptx-probe)
add_test(NAME ptx.manual COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/manual/check_forms.py $<TARGET_FILE:attncheck-ptx-probe>)
set_tests_properties(ptx.manual PROPERTIES LABELS cpu)

# Each file holds one card's results.
file(GLOB recordings CONFIGURE_DEPENDS recordings/*.txt)
foreach(recording ${recordings})
  cmake_path(GET recording STEM card)
  add_test(NAME ptx.recorded.${card} COMMAND attncheck-ptx-probe check ${recording})
  set_tests_properties(ptx.recorded.${card} PROPERTIES LABELS cpu)
endforeach()

add_executable(attncheck-emulator-tests-ptx accesses.cpp control.cpp matrix_sums.cpp microscaling.cpp races.cpp
  reading.cpp small_kernel.cpp tiles.cpp traces.cpp)
target_compile_options(attncheck-emulator-tests-ptx PRIVATE ${no_optimize})
target_link_libraries(attncheck-emulator-tests-ptx PRIVATE attncheck_ptx_forms GTest::gtest_main)
unity_build(attncheck-emulator-tests-ptx <gtest/gtest.h>)
gtest_discover_tests(attncheck-emulator-tests-ptx DISCOVERY_MODE PRE_TEST PROPERTIES LABELS cpu)
add_dependencies(attncheck-emulator-tests attncheck-emulator-tests-ptx)

include(${PROJECT_SOURCE_DIR}/cmake/wrapped_launches.cmake)
wrap_launches(mutant-ptx mutant_launch.cpp)
if(ATTNCHECK_CUDA)
  add_test(NAME ptx.mutants COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/mutants.py $<TARGET_FILE:attncheck>
                                    $<TARGET_FILE:attncheck-mutant-ptx>)
  set_tests_properties(ptx.mutants PROPERTIES LABELS emulate)
endif()
