#!/usr/bin/env bash
# Grounding with RadVLM-GRPO's settings. Beside common.sh's variables:
#   DATA_PATH  a folder of grounding sets as they were downloaded, to be built first. MAX_SIZE is its --max_size
#   IMAGE_DIR  where their images are, if not in it
source "$(dirname "$0")/common.sh"

prepare radvlm_grpo radvlm_grpo "$@"
if [[ -n ${DATA_PATH:-} ]]; then
    build_data "${RUN_DIR%/}-data" grounding --data_dir "$DATA_PATH" \
        ${IMAGE_DIR:+--image_dir "$IMAGE_DIR"} ${MAX_SIZE:+--max_size "$MAX_SIZE"} -- "$@"
fi
[[ -n ${DATA_DIR:-} ]] || build_data "${RUN_DIR%/}-data" sample --task grounding --cases 1280 -- "$@"
train_and_export train radvlm_grpo "$@"
