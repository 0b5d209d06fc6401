#!/bin/sh
set -a
. ./settings.env
set +a
nohup ./llama.cpp/build/bin/llama-server -m "$WEIGHTS" --api-key "$DOOR_KEY" -t $(nproc) > server.log 2>&1 &
