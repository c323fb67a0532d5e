#!/usr/bin/env bash
# Reports with CURV's settings: SFT and then GRPO, each in a folder under RUN_DIR. Beside common.sh's variables:
#   DATA_PATH  a data set as it was downloaded, to be built first
#   SOURCE     its kind: mimic-cxr (the default), chexpert-plus, iu-xray or reports
#   IMAGE_DIR  where its images are, if not in it
#   LORA_RANK  trains LoRA of this rank in both stages, and not every weight
#   SKIP_SFT   1 leaves the warm start out. Its own settings begin with "sft.", as in sft.optim.lr=1e-4
source "$(dirname "$0")/common.sh"

sort_stage_arguments "MODEL, RUN_DIR or DATA_DIR" "$@"
prepare curv curv "$@"
root=$RUN_DIR

[[ -z ${DATA_PATH:-} ]] ||
    build_data "$root/data" "${SOURCE:-mimic-cxr}" --data_path "$DATA_PATH" ${IMAGE_DIR:+--image_dir "$IMAGE_DIR"} -- "$@"
from_variable LORA_RANK actor_rollout_ref.model.lora_rank

if [[ ${SKIP_SFT:-0} == 0 ]]; then
    # SFT loads no scorer, and one that is missing should not come to light after it.
    prepare curv curv "$@"
    [[ -z ${DATA_DIR:-} ]] || setting data.train_files "$DATA_DIR/train.parquet"
    "$MEDRL" check "${settings[@]}" "${published[@]}" "$@"
    RUN_DIR=$root/sft
    train_and_export sft curv ${LORA_RANK:+"model.lora_rank=$LORA_RANK"} "${for_sft[@]}"
    MODEL=$root/sft/model
fi
RUN_DIR=$root/rl
train_and_export train curv "${published[@]}" "$@"
