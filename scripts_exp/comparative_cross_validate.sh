#!/usr/bin/env bash
# Tests on each fold in turn, with the next for validation and the rest for training, and prints the pooled table.
# FOLDS (5) is their number, and they are named from 0. comparative_common.sh lists the other variables.
# With the same RUN_DIR it goes on where it stopped.
source "$(dirname "$0")/comparative_common.sh"

FOLDS=${FOLDS:-5}
[[ -n ${DATA_PATH:-} ]] || fail "Set DATA_PATH to the labelled images."
[[ $FOLDS =~ ^[1-9][0-9]*$ && $FOLDS -ge 3 ]] || fail "FOLDS must be a number of 3 or more, and is '$FOLDS'."
shared=()
for argument in "$@"; do
    case $argument in
        run_dir=* | data.train_files=* | data.val_files=* | actor_rollout_ref.model.path=*)
            fail "Each fold has its own ${argument%%=*}. Set RUN_DIR, DATA_PATH or MODEL_PATH." ;;
        model=*) MODEL=$(unquoted "${argument#*=}") ;;
        *) shared+=("$argument") ;;
    esac
done
prepare "$EXPERIMENT" "$EXPERIMENT-folds" "$@"
root=$RUN_DIR start=$MODEL

for ((fold = 0; fold < FOLDS; fold++)); do
    TEST_SPLITS=$fold VAL_SPLITS=$(((fold + 1) % FOLDS)) TRAIN_SPLITS=""
    for ((other = 2; other < FOLDS; other++)); do TRAIN_SPLITS+=,$(((fold + other) % FOLDS)); done
    build_comparative "$root/data/$fold" "$@"

    RUN_DIR=$root/train/$fold MODEL=$start
    prepare "$EXPERIMENT" train
    setting data.train_files "$DATA_DIR/train.parquet"
    setting data.val_files "$DATA_DIR/val.parquet"
    "$MEDRL" train "${settings[@]}" "${published[@]}" "${shared[@]}"

    for stage in before after; do
        RUN_DIR=$root/$stage/$fold
        [[ $stage == before ]] || MODEL=$root/train/$fold
        prepare "$EXPERIMENT" "$stage"
        setting data.train_files "$DATA_DIR/train.parquet"
        "$MEDRL" eval "${settings[@]}" "${shared[@]}" --force
    done
done
"$MEDRL" compare "before=$root/before" "after=$root/after" "majority_class=$root/after:majority_class"
