#!/usr/bin/env bash
# Repeats the runs of docs/results.md that have no recipe: `benchmarks/samples.sh consultation`. By default it runs all.
# Each part works in runs/samples/PART. `medrl` must be on the PATH, and the part `defaults` reads $MEDRL_DATA/gmd.
# shellcheck disable=SC2086  # $task, $sft and $small hold several overrides.
set -euo pipefail

parts="consultation selfplay grounding comparative report defaults"
raw=${MEDRL_DATA:-.}
[[ $raw == /* ]] || raw=$PWD/$raw
small="data.mm_processor_kwargs={max_image_size:{longest_edge:256}} data.train_batch_size=8 optim.lr_scheduler_type=constant"

run_consultation() {
    medrl data sample --cases 2400 --output_dir data/sample
    sft="experiment=consultation_demo data.train_files=data/sample/sft_train.parquet optim={lr:2e-4,lr_warmup_steps:0}
        data.val_files=data/sample/sft_val.parquet data.val_max_samples=64"
    task="experiment=consultation_demo data.train_files=data/sample/train.parquet roles.doctor.max_tokens=56
        env.rewards.overlap=concise_f1"
    medrl sft $sft trainer.total_training_steps=120 run_dir=runs/sft
    medrl export runs/sft runs/warm
    medrl sft $sft trainer.total_training_steps=280 model=runs/warm run_dir=runs/more
    medrl train $task data.val_files=data/sample/val.parquet data.train_batch_size=16 data.shuffle=false \
        'actor_rollout_ref={rollout:{n:8,temperature:1.0},actor:{optim:{lr:3e-5,lr_warmup_steps:0,betas:[0.9,0.999]}}}' \
        trainer.total_training_steps=30 trainer.test_freq=10 model=runs/warm run_dir=runs/rl
    for name in warm more rl; do medrl eval $task model=runs/$name run_dir=runs/test-$name; done
    for other in rl:complaint_only warm more; do medrl compare runs/test-$other runs/test-rl; done
}

# KL is off, for speed.
run_selfplay() {
    medrl data sample --task selfplay --cases 4000 --output_dir data/notes
    sft="experiment=selfplay data.train_files=data/notes/sft_train.parquet optim={lr_scheduler_type:constant,lr_warmup_steps:0}"
    task="experiment=selfplay data.train_files=data/notes/train.parquet roles.assessor.max_tokens=64 roles.injector.max_tokens=32"
    medrl sft $sft trainer.total_training_steps=40 run_dir=runs/sft
    medrl sft $sft trainer.total_training_steps=80 run_dir=runs/more
    medrl export runs/sft runs/warm
    medrl train $task data.val_files=data/notes/val.parquet data.val_max_samples=48 model=runs/warm run_dir=runs/rl \
        algorithm.use_kl_in_reward=false data.train_batch_size=10 'actor_rollout_ref.actor.optim={lr:3e-4,lr_warmup_steps:0}' \
        trainer.total_training_steps=24 trainer.test_freq=8 trainer.val_before_train=false
    for name in warm more rl; do medrl eval $task model=runs/$name run_dir=runs/test-$name; done
}

run_grounding() {
    medrl data sample --task grounding --cases 750 --val_share 0.08 --test_share 0.4 --output_dir data/g
    mkdir -p short && echo '{{ question }}' > short/request.jinja
    medrl sft experiment=grounding env.prompts=short $small data.train_files=data/g/sft_train.parquet optim.lr=3e-4 \
        optim.lr_warmup_steps=10 trainer.total_training_steps=200 run_dir=runs/sft
    medrl export runs/sft runs/warm
    task="experiment=grounding env.prompts=short data.train_files=data/g/train.parquet roles.reader.max_tokens=32"
    medrl train $task data.val_files=data/g/val.parquet model=runs/warm run_dir=runs/rl \
        'actor_rollout_ref.actor.optim={lr:3e-5,lr_warmup_steps:0}' trainer.total_training_steps=30
    for name in warm rl; do medrl eval $task model=runs/$name run_dir=runs/test-$name; done
}

run_comparative() {
    medrl data sample --task comparative --cases 400 --test_share 0.5 --output_dir data/c
    medrl sft experiment=comparative $small data.train_files=data/c/sft_train.parquet optim.lr=1e-4 \
        optim.lr_warmup_steps=0 trainer.total_training_steps=16 run_dir=runs/sft
    medrl export runs/sft runs/warm
    task="experiment=comparative data.train_files=data/c/train.parquet roles.reader.max_tokens=24"
    medrl train $task data.val_files=data/c/val.parquet model=runs/warm run_dir=runs/rl \
        'actor_rollout_ref.model={lora_rank:16,lora_alpha:32}' 'actor_rollout_ref.actor.optim={lr:1e-4,lr_warmup_steps:0}' \
        trainer.total_training_steps=24 trainer.test_freq=8
    for name in warm rl; do medrl eval $task model=runs/$name run_dir=runs/test-$name; done
}

# Coherence is off, since the warm start's thinking is written by rule. A rate of 1e-4 does not move validation.
run_report() {
    medrl data sample --task report --cases 750 --val_share 0.08 --test_share 0.32 --output_dir data/r
    medrl sft experiment=report env.variant=concise $small data.train_files=data/r/sft_train.parquet optim.lr=3e-4 \
        trainer.total_training_steps=40 run_dir=runs/sft
    medrl export runs/sft runs/warm
    task="experiment=report env.accuracy.entities=0.4 env.variant=concise env.rewards.coherence_cxr=0 data.train_files=data/r/train.parquet
        roles.reader.max_tokens=96"
    medrl train $task data.val_files=data/r/val.parquet model=runs/warm run_dir=runs/rl rollout.n_agent=4 \
        'actor_rollout_ref.model={lora_rank:16,lora_alpha:32}' 'actor_rollout_ref.actor.optim={lr:4e-4,lr_warmup_steps:0}' \
        'trainer={total_training_steps:20,test_freq:20,val_before_train:false}'
    for name in warm rl; do medrl eval $task model=runs/$name run_dir=runs/test-$name; done
}

run_defaults() {
    medrl data symptoms --data_path "$raw/gmd" --output_dir data/gmd
    medrl sft experiment=symptoms data.train_files=data/gmd/sft_train.parquet trainer.total_training_steps=50 run_dir=runs/sft
    medrl export runs/sft runs/warm
    task="experiment=symptoms data.train_files=data/gmd/train.parquet"
    medrl train $task data.val_files=data/gmd/val.parquet data.val_max_samples=40 model=runs/warm trainer.total_training_steps=3 run_dir=runs/rl
    medrl eval $task model=runs/rl run_dir=runs/test
    medrl compare runs/test:blind_guess runs/test
}

for part in ${*:-$parts}; do
    if [[ " $parts " != *" $part "* ]]; then
        echo "Error: there is no part $part. There are: $parts" >&2
        exit 2
    fi
    mkdir -p "runs/samples/$part"
    (
        cd "runs/samples/$part"
        "run_$part"
    )
done
