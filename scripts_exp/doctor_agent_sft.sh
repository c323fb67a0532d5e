#!/usr/bin/env bash
# DoctorAgent-RL's warm start. common.sh lists the variables.
source "$(dirname "$0")/common.sh"

train_and_export sft doctor_agent_dynamic "$@"
