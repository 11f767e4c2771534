# Two layouts of one tree of bin/, lib/ and share/. `cmake --install` puts it in lib/attncheck, with a link in
# bin/. The component `wheel`, which pyproject.toml asks for, puts it in the Python package.
include(CMakePackageConfigHelpers)

set(programs attncheck attncheck-worker)
set(modules attncheck-emu-cuda attncheck-emu-hip attncheck-models)
foreach(backend attncheck-cuda attncheck-hip)
  if(TARGET ${backend})
    list(APPEND modules ${backend})
  endif()
endforeach()
set_target_properties(${programs} ${modules} attncheck-python PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

set(emulation attncheck-cudart attncheck-emulated-gpu)
if(TARGET attncheck-cuda-emulated)
  list(APPEND emulation attncheck-cuda-emulated)
endif()
set_target_properties(${emulation} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/..")

write_basic_package_version_file(attncheck-config-version.cmake COMPATIBILITY SameMajorVersion)

# `prefix` is where find_package looks, and `home` holds the tree. Further arguments go to every install().
function(install_tree prefix home)
  install(TARGETS ${programs} DESTINATION ${home}/bin ${ARGN})
  install(TARGETS ${modules} DESTINATION ${home}/lib ${ARGN})
  install(TARGETS ${emulation} DESTINATION ${home}/lib/emulation ${ARGN})
  install(DIRECTORY golden/cases/ DESTINATION ${home}/share/golden ${ARGN})
  install(DIRECTORY contracts DESTINATION ${home}/share ${ARGN})
  install(DIRECTORY examples DESTINATION ${home}/share ${ARGN} PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY include DESTINATION ${prefix} ${ARGN})
  install(FILES cmake/attncheck-config.cmake ${PROJECT_BINARY_DIR}/attncheck-config-version.cmake
          DESTINATION ${prefix}/lib/cmake/attncheck ${ARGN})
endfunction()

install_tree(. lib/attncheck)
file(CREATE_LINK ../lib/attncheck/bin/attncheck ${PROJECT_BINARY_DIR}/link-to-attncheck SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/link-to-attncheck DESTINATION bin RENAME attncheck)

set(in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install_tree(attncheck attncheck ${in_wheel})
install(TARGETS attncheck-python attncheck-processor DESTINATION attncheck/lib ${in_wheel})
install(FILES python/pytest_attncheck.py DESTINATION . ${in_wheel})
get_target_property(fmt_type fmt::fmt TYPE)
if(fmt_type STREQUAL "SHARED_LIBRARY") # the one library that a user's machine may lack
  install(FILES $<TARGET_FILE:fmt::fmt> DESTINATION attncheck/lib RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt> ${in_wheel})
endif()
