#!/usr/bin/env bash
# DoctorAgent-RL with a drawn turn budget. common.sh lists the variables.
source "$(dirname "$0")/common.sh"

require_warm_start "$@"
train_and_export train doctor_agent_dynamic "$@"
