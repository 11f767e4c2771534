add_library(attncheck_workloads STATIC workloads.cpp)
target_link_libraries(attncheck_workloads PUBLIC attncheck_report)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file ${folders})
  cmake_path(GET list_file PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
