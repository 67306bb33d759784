cmake_minimum_required(VERSION 3.18)
project(from_cpp CXX)

find_package(scriptoptim REQUIRED)
add_executable(from_cpp from_cpp.cpp)
target_link_libraries(from_cpp PRIVATE scriptoptim::scriptoptim)
