# shellcheck shell=bash
# Sourced by the self-play scripts. They read common.sh's variables, and MedSeRL's own:
#   PRETRAIN                the model to start from, as MODEL
#   PROMPT_DATA             what `medrl data` wrote, or its training file; MEDEC's folder or one of its files; or a
#                           file of your notes. MEDEC without its training file is divided by case.
#                           The built-in sample if neither it nor DATA_DIR is set
#   ROLLOUT_BATCH_SIZE      notes a round (64)
#   TRAIN_BATCH_SIZE        notes an update (16)
#   MICRO_TRAIN_BATCH_SIZE  chats of the greatest length that fit one pass (2)
#   VCF_MIN_JACCARD (0.85), VCF_MAX_JACCARD (0.99), VCF_MAX_WORD_EDITS (6)
#   VCF_MAX_RETRIES         the injector's attempts in all (3)
#   ACTOR_LEARNING_RATE (5e-7), KL_COEF (1e-4), MAX_EPOCHS (5)
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL=${PRETRAIN:-${MODEL:-}}

from_variable ROLLOUT_BATCH_SIZE data.train_batch_size
from_variable TRAIN_BATCH_SIZE actor_rollout_ref.actor.ppo_mini_batch_size
# shellcheck disable=SC2016
from_variable MICRO_TRAIN_BATCH_SIZE actor_rollout_ref.actor.ppo_max_token_len_per_gpu \
    '"${tokens_of:' ',${data.max_prompt_length},${data.max_response_length}}"'
from_variable VCF_MIN_JACCARD env.vcf.min_jaccard
from_variable VCF_MAX_JACCARD env.vcf.max_jaccard
from_variable VCF_MAX_WORD_EDITS env.vcf.max_word_edits
from_variable VCF_MAX_RETRIES env.attempts
from_variable ACTOR_LEARNING_RATE actor_rollout_ref.actor.optim.lr
from_variable KL_COEF algorithm.kl_ctrl.kl_coef
[[ -z ${KL_COEF:-} ]] || published+=(algorithm.use_kl_in_reward=true)
from_variable MAX_EPOCHS trainer.total_epochs

# find_data FOLDER ARGUMENT... sets DATA_DIR from PROMPT_DATA. Notes are built into FOLDER, with any env.prompts.
find_data() {
    [[ -n ${PROMPT_DATA:-} ]] || return 0
    [[ -e $PROMPT_DATA ]] || fail "PROMPT_DATA: $PROMPT_DATA does not exist."
    local source=(notes) name
    name=$(basename -- "$PROMPT_DATA")
    if [[ -f $PROMPT_DATA/manifest.json ]]; then
        DATA_DIR=$PROMPT_DATA
        return
    elif [[ $name == *.parquet && -f $(dirname -- "$PROMPT_DATA")/manifest.json ]]; then
        DATA_DIR=$(dirname -- "$PROMPT_DATA")
        [[ $name == train.parquet ]] || fail "PROMPT_DATA: give $DATA_DIR or its train.parquet, and not $name."
        return
    elif [[ -d $PROMPT_DATA ]]; then
        source=(medec)
        [[ -n $(find -L "$PROMPT_DATA" -maxdepth 2 -type f -iname '*train*') ]] || source+=(--resplit)
    elif [[ $(head -c 1000 -- "$PROMPT_DATA" | tr -d '\0') == *"Error Sentence ID"* ]]; then
        source=(medec --resplit)
    fi
    build_data "$1" "${source[@]}" --data_path "$PROMPT_DATA" -- "${@:2}"
}
