# cmake -B build -DCMAKE_PREFIX_PATH=FOLDER && cmake --build build
# FOLDER is that of libtorch, or of the torch package. find_package(Torch) does as well, but in a CUDA
# build of torch it asks for a CUDA toolkit.
cmake_minimum_required(VERSION 3.18)
project(libtorch_only CXX)

find_path(TORCH_INCLUDE torch/script.h REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)

add_executable(libtorch_only main.cpp)
target_compile_features(libtorch_only PRIVATE cxx_std_20)
target_include_directories(libtorch_only SYSTEM PRIVATE ${TORCH_INCLUDE})
target_link_libraries(libtorch_only PRIVATE ${TORCH_CPU} ${C10})
