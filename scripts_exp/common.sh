# shellcheck shell=bash
# Sourced by every script. Their arguments are passed on, and win over these variables:
#   DATA_DIR  what `medrl data` wrote; the built-in sample if it is not set
#   MODEL     the model to start from, or to evaluate
#   RUN_DIR   a new folder under runs/ by default; give an earlier one to resume
#   MEDRL     the command; by default the checkout's own, or else the one on PATH
set -euo pipefail

if [[ -z ${MEDRL:-} ]]; then
    MEDRL=$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/medrl
    [[ -x $MEDRL ]] || MEDRL=medrl
fi

fail() {
    echo "Error: $1" >&2
    exit 2
}

# In quotes, Hydra takes a path with spaces or commas as it is.
setting() {
    settings+=("$1='${2//\'/\\\'}'")
}

unquoted() {
    local value=${1#[\"\']}
    echo "${value%[\"\']}"
}

# prepare EXPERIMENT FOLDER_NAME ARGUMENT... fills `settings`, and sets RUN_DIR.
prepare() {
    settings=("experiment=$1")
    RUN_DIR=${RUN_DIR:-runs/$2-$(date +%Y%m%d-%H%M%S)}
    for argument in "${@:3}"; do
        case $argument in
            run_dir=*) RUN_DIR=$(unquoted "${argument#*=}") ;;
            --multirun | -m) fail "A script makes one run. Call medrl itself for --multirun." ;;
        esac
    done
    setting run_dir "$RUN_DIR"
    [[ -z ${MODEL:-} ]] || setting model "$MODEL"
}

require_warm_start() {
    for argument in "$@"; do
        [[ $argument != model=* && $argument != actor_rollout_ref.model.path=* ]] || return 0
    done
    [[ -n ${MODEL:-} ]] || fail "This experiment starts from a warm start. Set MODEL to what doctor_agent_sft.sh exports."
}

# train_and_export train|sft EXPERIMENT ARGUMENT...
train_and_export() {
    local prefix="" name=$2 number=1
    [[ $1 == train ]] || { prefix=sft_ && name=$2-sft; }
    prepare "$2" "$name" "${@:3}"
    if [[ -n ${DATA_DIR:-} ]]; then
        setting data.train_files "$DATA_DIR/${prefix}train.parquet"
        setting data.val_files "$DATA_DIR/${prefix}val.parquet"
    fi
    "$MEDRL" "$1" "${settings[@]}" "${@:3}"
    if [[ -e $RUN_DIR/model ]]; then
        while [[ -e $RUN_DIR/model-old-$number ]]; do number=$((number + 1)); done
        mv -- "$RUN_DIR/model" "$RUN_DIR/model-old-$number"
    fi
    "$MEDRL" export "$RUN_DIR" "$RUN_DIR/model"
}

# sort_stage_arguments "VARIABLES TO SET INSTEAD" ARGUMENT... fills `for_sft` with those that a warm start shares.
sort_stage_arguments() {
    for_sft=()
    for argument in "${@:2}"; do
        case $argument in
            model=* | actor_rollout_ref.model.path=* | run_dir=* | data.train_files=* | data.val_files=*)
                fail "Each stage has its own ${argument%%=*}. Set $1." ;;
            sft.* | +sft.* | savings.* | env.* | hardware=* | seed=* | trainer.n_gpus_per_node=* | repeatable=* | \
                checkpoint_minutes=* | *data.mm_processor_kwargs* | *data.apply_chat_template_kwargs*)
                for_sft+=("$argument") ;;
        esac
    done
}

# The overrides that from_variable has found.
published=()

# from_variable NAME KEY [PREFIX SUFFIX]
from_variable() {
    [[ -n ${!1:-} ]] || return 0
    [[ ${!1} =~ ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$ ]] || fail "$1 must be a number, and is '${!1}'."
    published+=("$2=${3:-}${!1}${4:-}")
}

# build_data FOLDER SOURCE OPTION... -- ARGUMENT...
build_data() {
    local command=() argument
    DATA_DIR=$1 && shift
    while [[ $1 != -- ]]; do command+=("$1") && shift; done
    for argument in "$@"; do
        [[ $argument != env.prompts=* ]] || command+=(--prompts "$(unquoted "${argument#*=}")")
    done
    "$MEDRL" data "${command[@]}" --output_dir "$DATA_DIR"
}
