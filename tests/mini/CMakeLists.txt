# A miniature of llama.cpp's shape: a shared libllama, a llama-server, and the options that we set.
cmake_minimum_required(VERSION 3.18)
if (NOT GGML_CUDA)
    # This skips the trial build of CMake, which takes as long as the rest of configuring.
    set(CMAKE_C_COMPILER_FORCED ON)
endif()
project(mini C)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

option(GGML_CUDA "CUDA" OFF)
option(GGML_CUDA_GRAPHS "CUDA graphs" ON)
option(GGML_NATIVE "native code" ON)
option(MINI_LOUD "a louder --version" OFF)
if (LLAMA_CURL)
    message(WARNING "LLAMA_CURL is deprecated and will be ignored")
endif()
if (GGML_NATIVE)
    add_compile_options(-march=native)
endif()

file(GLOB SOURCES src/*.c)
add_library(llama ${SOURCES})
target_include_directories(llama PUBLIC override src)
set_target_properties(llama PROPERTIES VERSION 1.2.3 SOVERSION 1)

if (GGML_CUDA)
    add_subdirectory(cuda)
    target_link_libraries(llama PRIVATE ggml-cuda)
endif()

add_executable(llama-server server/main.c server/generate.c)
target_link_libraries(llama-server PRIVATE llama)
# Optimizing the server would take half of each build.
target_compile_options(llama-server PRIVATE -O0)
target_compile_definitions(llama-server PRIVATE LOUD=$<BOOL:${MINI_LOUD}>)
