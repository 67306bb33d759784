# One build for both examples and the test's own program.
cmake_minimum_required(VERSION 3.18)
project(embedding_tests CXX)
add_compile_options(-Wall -Wextra -Werror)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

add_subdirectory(../../../tools/examples/embed embed)
add_subdirectory(../../../tools/examples/libtorch libtorch)

find_package(scriptoptim REQUIRED)
add_executable(drive drive.cpp)
target_link_libraries(drive PRIVATE scriptoptim::scriptoptim)
