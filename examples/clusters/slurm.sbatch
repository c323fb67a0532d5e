#!/usr/bin/env bash
# sbatch examples/clusters/slurm.sbatch experiment=consultation run_dir=/shared/runs/first
# Submit it with MedRL's environment active. That, your home and run_dir must be on storage that all nodes share.
# Ten minutes before the time limit the run saves, and the job is queued again to go on.
#SBATCH --job-name=medrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
ray get-auth-token --generate >/dev/null
# Without this file, Ray's head asks cloud metadata addresses who hosts it.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:6379
start() {
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}
start "${nodes[0]}" --head --port=6379 --include-dashboard=false
for node in "${nodes[@]:1}"; do start "$node" --address="$address"; done

export RAY_ADDRESS=$address
timeout 600 python -c "
import ray, time
ray.init()
while sum(node['Alive'] for node in ray.nodes()) < ${#nodes[@]}:
    time.sleep(1)"

medrl train hardware=cluster "trainer.nnodes=${#nodes[@]}" "$@" &
run=$! status=0
trap 'kill -TERM $run' TERM
# A signal ends the first wait, and the run is still saving.
wait $run || status=$?
if kill -0 $run 2>/dev/null; then wait $run && status=0 || status=$?; fi
[[ $status != 143 ]] || scontrol requeue "$SLURM_JOB_ID"
exit $status
