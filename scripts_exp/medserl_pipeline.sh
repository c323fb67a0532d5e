#!/usr/bin/env bash
# Data, a warm start, self-play, and the assessor's test before and after it, each in a folder under RUN_DIR.
# SKIP_SFT=1 leaves the warm start out. Its own settings begin with "sft.", as in sft.optim.lr=1e-4.
# medserl_common.sh lists the other variables.
source "$(dirname "$0")/medserl_common.sh"

sort_stage_arguments "PRETRAIN, RUN_DIR or PROMPT_DATA" "$@"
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
