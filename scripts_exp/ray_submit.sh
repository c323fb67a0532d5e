#!/usr/bin/env bash
# Runs `medrl ARGUMENT...`, or another script of this folder, as a job on a Ray cluster:
#   ray_submit.sh train experiment=consultation hardware=cluster run_dir=/shared/runs/first
#   MODEL=/shared/warm DATA_DIR=/shared/mt RUN_DIR=/shared/runs/rl ray_submit.sh doctor_agent_dynamic.sh
# The job carries this checkout's code. Other paths are the cluster's, and must be absolute.
#   RAY_ADDRESS  the head's dashboard (http://127.0.0.1:8265). Ray reads its token from RAY_AUTH_TOKEN or ~/.ray
#   FILES        files and folders of yours to carry, with colons between them. The job finds each as files/NAME
#   FORWARD      more variables to carry, with spaces between them. The trackers' and the hub's go anyway
#   JOB_GPUS     GPUs for the command itself, which sft and eval need, since they run on one node. Training
#                cannot use these, so submit a pipeline's SFT, training and evaluation as separate jobs
#   NO_WAIT      1 returns once the job is submitted
source "$(dirname "$0")/common.sh"

[[ $# -gt 0 ]] || fail "Give medrl's arguments, or a script's name and its arguments."
checkout=$(cd "$(dirname "$0")/.." && pwd)
bin=$(dirname "$(command -v "$MEDRL" || fail "There is no command $MEDRL. Run \`make install\`.")")
stage=$(mktemp -d)
trap 'rm -rf -- "$stage"' EXIT

# Only the code is uploaded, and no data that may lie in the checkout.
mkdir -p "$stage/job/files"
tar -C "$checkout" -c --exclude=__pycache__ envs rewards data_builders verl_ext config scripts_exp | tar -C "$stage/job" -x
IFS=: read -ra own <<<"${FILES:-}"
for file in "${own[@]}"; do
    [[ -e $file ]] || fail "FILES names $file, which does not exist."
    [[ ! -e $stage/job/files/$(basename -- "$file") ]] || fail "FILES has two that are called $(basename -- "$file")."
    cp -RL -- "$file" "$stage/job/files/"
done

# Ray would join the arguments into one line for a shell, and lose their quotes.
command=(./medrl "$@")
if [[ $1 == *.sh ]]; then
    [[ -f $checkout/scripts_exp/${1##*/} ]] || fail "scripts_exp has no ${1##*/}."
    command=(bash "scripts_exp/${1##*/}" "${@:2}")
fi
printf '#!/bin/sh\nexec python -m verl_ext "$@"\n' >"$stage/job/medrl"
{
    echo 'chmod +x medrl && export MEDRL=./medrl'
    printf 'exec' && printf ' %q' "${command[@]}"
} >"$stage/job/job.sh"

# Keys go in a file, since every user of this machine can read a command line.
for name in ${FORWARD:-}; do [[ -v $name ]] || fail "FORWARD names $name, which is not set."; done
"$bin/python" - ${FORWARD:-} >"$stage/runtime.json" <<'PYTHON'
import json, os, sys

usual = ("HF_TOKEN", "OPENAI_API_KEY", "TENSORBOARD_DIR", "DATA_DIR", "MODEL", "RUN_DIR", *sys.argv[1:])
carried = {name: value for name, value in os.environ.items() if name in usual or name.startswith("WANDB_")}
# After `ray job stop`, Ray would allow three seconds for the checkpoint.
print(json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "1800", "RAY_USAGE_STATS_ENABLED": "0"} | carried}))
PYTHON

options=(--address "${RAY_ADDRESS:-http://127.0.0.1:8265}" --working-dir "$stage/job" --runtime-env "$stage/runtime.json")
[[ -z ${JOB_GPUS:-} ]] || options+=(--entrypoint-num-gpus "$JOB_GPUS")
[[ ${NO_WAIT:-0} == 0 ]] || options+=(--no-wait)
# The request holds the keys, so a proxy must not get one that is meant for this machine.
exempt='import os, sys; from verl_ext.compat import proxies; proxies.exempt_this_machine(); os.execv(sys.argv[1], sys.argv[1:])'
PYTHONPATH=$checkout "$bin/python" -P -c "$exempt" "$bin/ray" job submit "${options[@]}" -- bash job.sh
