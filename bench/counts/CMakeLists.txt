file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(attncheck-counts ${sources})
target_link_libraries(attncheck-counts PRIVATE attncheck_workloads attncheck_worker attncheck_emulator_device)
target_compile_options(attncheck-counts PRIVATE ${no_optimize})
unity_build(attncheck-counts)
add_dependencies(attncheck-counts attncheck-emu-cuda attncheck-emu-hip)

if(NOT ATTNCHECK_SANITIZE) # the counts would be the same
  add_test(NAME counts COMMAND attncheck-counts)
  set_tests_properties(counts PROPERTIES LABELS cpu)
endif()
