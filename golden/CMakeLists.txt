add_test(NAME golden.reference COMMAND attncheck golden check)
set_tests_properties(golden.reference PROPERTIES LABELS "golden;cpu")

foreach(backend emu-cuda emu-hip cuda hip)
  string(REGEX REPLACE "^emu-.*" cpu label ${backend})
  add_test(NAME golden.${backend} COMMAND attncheck golden check --backend ${backend})
  set_tests_properties(golden.${backend} PROPERTIES LABELS "golden;${label}" SKIP_RETURN_CODE 77)
endforeach()
