# cmake -B build -DCMAKE_PREFIX_PATH="$(dirname "$(scriptoptim build opt.pt)")" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(embed CXX)

find_package(scriptoptim REQUIRED)
add_executable(embed main.cpp)
target_link_libraries(embed PRIVATE scriptoptim::scriptoptim)
