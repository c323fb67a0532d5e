#!/usr/bin/env bash
# MedSeRL's self-play. medserl_common.sh lists the variables.
source "$(dirname "$0")/medserl_common.sh"

prepare medserl medserl "$@"
find_data "${RUN_DIR%/}-data" "$@"
train_and_export train medserl "${published[@]}" "$@"
