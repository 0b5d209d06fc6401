#!/bin/sh
git clone https://github.com/ggml-org/llama.cpp && cd llama.cpp
git fetch origin pull/20001/head:trial && git checkout trial
cmake -B build -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=120
cmake --build build -j 8
