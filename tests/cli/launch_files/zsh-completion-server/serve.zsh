#!/usr/bin/env zsh
llama-server \
    -hf acme/Sprout-GGUF \
    --port 8033 -ngl 80 -fa -ub 256 -b 512 -dt 0.2 \
    --ctx-size 0 --cache-reuse 128 &
