# shellcheck shell=bash
# Sourced by the comparative scripts. They read common.sh's variables, and Comparative-R1's own:
#   DATA_PATH    all.jsonl, a table of labels, or a folder a class, to be built first
#   TRAIN_SPLITS (0,1,2), VAL_SPLITS (3,4), TEST_SPLITS, NUM_IMAGES (2), TARGET_STRATEGY (random),
#   NUM_COMP_SAMPLES (1000), and CLASSES, FOLDS, IMAGE_DIR and MAX_SIZE: the flags of `medrl data comparative`
#   NEW_FOLDS=1, ALLOW_SHARED_PATIENTS=1  for folds that share a patient
#   MODEL_PATH   the model to start from, as MODEL
#   NUM_GPUS     all that are found by default; the published runs had 4
#   BATCH_SIZE (32), N_SAMPLES (4), TEMPERATURE (0.7), SAVE_FREQ (5)
#   EXPERIMENT   comparative_r1, or comparative for the reward that passes the audit
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL=${MODEL_PATH:-${MODEL:-}}
EXPERIMENT=${EXPERIMENT:-comparative_r1}

from_variable NUM_GPUS trainer.n_gpus_per_node
from_variable BATCH_SIZE data.train_batch_size
from_variable N_SAMPLES actor_rollout_ref.rollout.n
from_variable TEMPERATURE actor_rollout_ref.rollout.temperature
from_variable SAVE_FREQ trainer.save_freq

# build_comparative FOLDER ARGUMENT...
build_comparative() {
    local flags=() pair name
    for pair in TRAIN_SPLITS=train_splits VAL_SPLITS=val_splits TEST_SPLITS=test_splits NUM_IMAGES=num_images \
        TARGET_STRATEGY=target_class_strategy NUM_COMP_SAMPLES=num_comparative_samples CLASSES=classes FOLDS=folds \
        IMAGE_DIR=image_dir MAX_SIZE=max_size; do
        name=${pair%=*}
        [[ -z ${!name:-} ]] || flags+=("--${pair#*=}=${!name}")
    done
    [[ ${NEW_FOLDS:-0} == 0 ]] || flags+=(--new_folds)
    [[ ${ALLOW_SHARED_PATIENTS:-0} == 0 ]] || flags+=(--allow_shared_patients)
    build_data "$1" comparative --data_path "$DATA_PATH" "${flags[@]}" -- "${@:2}"
}
