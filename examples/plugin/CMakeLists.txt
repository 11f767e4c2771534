# A project of its own, built against an installed attncheck. ctest then checks the plug-in.
cmake_minimum_required(VERSION 3.22)
project(my_kernels LANGUAGES CXX)

find_package(attncheck 0.1 REQUIRED)

add_library(mine MODULE merge_states.cpp)
target_compile_features(mine PRIVATE cxx_std_20)
target_link_libraries(mine PRIVATE attncheck::backend)

enable_testing()
attncheck_add_test(mine ARGS --cases 100)
