# Builds the real attention kernels once more, from a copy with switchable faults patched in.
set(patched ${CMAKE_CURRENT_BINARY_DIR}/patched)
file(GLOB_RECURSE stale ${patched}/*.h) # an earlier copy would hide a header that is no longer patched

# plant(FILE PATTERN REPLACEMENT [PATTERN REPLACEMENT]...)
function(plant file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  while(ARGN)
    list(POP_FRONT ARGN pattern replacement)
    if(NOT text MATCHES "${pattern}")
      message(FATAL_ERROR "${file} no longer holds '${pattern}': update property_tests/faults/planted/plant.cmake")
    endif()
    string(REGEX REPLACE "${pattern}" "${replacement}" text "${text}")
  endwhile()
  file(WRITE ${patched}/${file}.new "#include \"property_tests/faults/planted/planted.h\"\n${text}")
  configure_file(${patched}/${file}.new ${patched}/${file} COPYONLY)
  list(REMOVE_ITEM stale ${patched}/${file})
  set(stale "${stale}" PARENT_SCOPE)
endfunction()

plant(optimized/attention/flash.h
  "gpu::barrier... +// the other warps have stored" "if (!planted(\"missing-barrier\")) \\0")
plant(optimized/common/stage_rows.h
  "gpu::wait_copies<kLaterGroups>" "if (!planted(\"missing-wait\")) \\0")
plant(optimized/attention/block_rows.h
  "column < target.out.width" "\\0 + 8 * planted(\"overrun\")")
plant(optimized/attention/batch.h
  "position_of_query.tokens.begin. . batch_.window_right" "\\0 + planted(\"mask-off-by-one\")")

# The faults are in Prefill and Decode, so the contract asks for no other form.
foreach(file general/general_attention.h fp8_output.h)
  plant(optimized/attention/${file} "\"[a-z0-9_]+\": \"any\",?" " ")
endforeach()

# The other operations are left out, to save building them again.
plant(optimized/backend/launchers.h "return {[^}]*}" "return {attention_launcher()}")

if(stale)
  file(REMOVE ${stale})
endif()

add_backend(planted NVIDIA CXX ${PROJECT_SOURCE_DIR}/optimized/attention/attention.cu
            ${PROJECT_SOURCE_DIR}/optimized/attention/general/general_attention.cu)
target_include_directories(attncheck-planted BEFORE PRIVATE ${patched})
