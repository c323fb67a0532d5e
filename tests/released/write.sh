#!/usr/bin/env bash
# Writes tests/released/COMMIT.tar.xz: data sets, runs and an export, as that commit of MedRL leaves them.
#
#   tests/released/write.sh COMMIT      # from the project's root, with its environment active
set -euo pipefail
archive=$PWD/tests/released/$1.tar.xz
code=$(mktemp -d)
home=/tmp/medrl-released  # test_released.py puts its own folder in this one's place.
mkdir "$home"
trap 'rm -rf "$code" "$home"' EXIT
git archive "$1" | tar -x -C "$code"
export PYTHONPATH=$code
cd "$home"
medrl() { python -m verl_ext "$@"; }

python -c "from tests import tiny; tiny.save('model')"
cat >noise.py <<'PYTHON'
def score(case, chat):
    return len(chat.messages[-1].content) / 10
PYTHON
for task in consultation selfplay grounding; do
    medrl data sample --task $task --cases 12 --output_dir "data/$task"
done
medrl data sample --task report --cases 6 --output_dir data/report
medrl data sample --task comparative --cases 20 --output_dir data/comparative

task=(experiment=consultation hardware=cpu model=model)
play=(roles.patient.kind=scripted roles.doctor.max_tokens=6 env.max_turns=2 data.train_files=data/consultation/train.parquet)
medrl sft "${task[@]}" data.train_files=data/consultation/sft_train.parquet trainer.total_training_steps=2 run_dir=sft
medrl train "${task[@]}" "${play[@]}" data.val_files=data/consultation/val.parquet data.train_batch_size=2 \
    env.custom_rewards.noise.function=noise.py:score trainer.total_training_steps=2 run_dir=rl
medrl export rl export
medrl eval "${task[@]}" "${play[@]}" model=export run_dir=eval
medrl audit experiment=selfplay data.train_files=data/selfplay/train.parquet data.train_max_samples=2 run_dir=audit || true
tar --exclude train.log --exclude report.html --exclude __pycache__ --owner 0 --group 0 -cJf "$archive" -- *
