#!/usr/bin/env bash
# Builds the data and trains with Comparative-R1's settings. comparative_common.sh lists the variables.
source "$(dirname "$0")/comparative_common.sh"

prepare "$EXPERIMENT" "$EXPERIMENT" "$@"
[[ -z ${DATA_PATH:-} ]] || build_comparative "${RUN_DIR%/}-data" "$@"
train_and_export train "$EXPERIMENT" "${published[@]}" "$@"
