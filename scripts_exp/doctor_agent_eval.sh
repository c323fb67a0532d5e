#!/usr/bin/env bash
# DoctorAgent-RL's evaluation: 10 turns on the test split, graded by a judge. common.sh lists the variables.
source "$(dirname "$0")/common.sh"

prepare doctor_agent_rm doctor_agent-eval "$@"
[[ -z ${DATA_DIR:-} ]] || setting data.train_files "$DATA_DIR/train.parquet"
"$MEDRL" eval "${settings[@]}" "$@"
