#!/usr/bin/env bash
# Data, a warm start, self-play, and the assessor's test before and after it, each in a folder under RUN_DIR.
# SKIP_SFT=1 leaves the warm start out. Its own settings begin with "sft.", as in sft.optim.lr=1e-4.
# medserl_common.sh lists the other variables.
source "$(dirname "$0")/medserl_common.sh"

for_sft=()
for argument in "$@"; do
    case $argument in
        model=* | actor_rollout_ref.model.path=* | run_dir=* | data.train_files=* | data.val_files=*)
            fail "Each stage has its own ${argument%%=*}. Set PRETRAIN, RUN_DIR or PROMPT_DATA." ;;
        sft.* | +sft.* | savings.* | hardware=* | seed=* | trainer.n_gpus_per_node=* | *data.apply_chat_template_kwargs*)
            for_sft+=("$argument") ;;
    esac
done
prepare medserl medserl-pipeline "$@"
root=$RUN_DIR

find_data "$root/data" "$@"
[[ -n ${DATA_DIR:-} ]] || build_data "$root/data" sample --task selfplay -- "$@"
[[ -f $DATA_DIR/test.parquet ]] || fail "$DATA_DIR has no test.parquet to evaluate on."

if [[ ${SKIP_SFT:-0} == 0 ]]; then
    RUN_DIR=$root/sft
    train_and_export sft medserl "${for_sft[@]}"
    MODEL=$root/sft/model
fi
RUN_DIR=$root/rl
train_and_export train medserl "${published[@]}" "$@"

for stage in before after; do
    RUN_DIR=$root/$stage
    [[ $stage == before ]] || MODEL=$root/rl/model
    prepare medserl "$stage"
    setting data.train_files "$DATA_DIR/train.parquet"
    # With --force, a pipeline that has been trained for longer is evaluated anew.
    "$MEDRL" eval "${settings[@]}" "${published[@]}" "$@" --force
done
"$MEDRL" compare "before=$root/before" "after=$root/after"
