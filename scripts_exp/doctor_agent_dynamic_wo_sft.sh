#!/usr/bin/env bash
# DoctorAgent-RL without a warm start. common.sh lists the variables.
source "$(dirname "$0")/common.sh"

train_and_export train doctor_agent_dynamic_wo_sft "$@"
