#!/usr/bin/env bash
# two_nodes.sh COMMAND...: runs it beside a Ray cluster of two nodes, in a network and a process table of its own.
# The second node cannot see the folder `private`. Ray ends when this script does, and leaves its files in RAY_TMPDIR.
set -euo pipefail
if [[ $$ != 1 ]]; then exec unshare --pid --fork --kill-child --mount-proc bash "$0" "$@"; fi

echo '{}' >"$HOME/ray_bootstrap_config.yaml"  # Or Ray looks for a cloud.
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 GLOO_SOCKET_IFNAME=lo RAY_enable_worker_prestart=0
export CUDA_VISIBLE_DEVICES=1000  # A name for the logical GPU, and no real one.
ray get-auth-token --generate >/dev/null
both=(--num-cpus=6 --num-gpus=1 --object-store-memory=100000000)
ray start --head --node-ip-address=127.0.0.1 --port=6379 --min-worker-port=20000 --max-worker-port=20999 "${both[@]}" >ray.log
# As on a machine of its own, it unpacks a job's files apart from the head's.
own='for folder in private "$RAY_TMPDIR/ray/session_latest/runtime_resources"; do mount -t tmpfs none "$folder"; done'
unshare -m bash -ec "$own"'; exec "$@"' - \
    ray start --address=127.0.0.1:6379 --node-ip-address=127.0.0.2 --min-worker-port=21000 --max-worker-port=21999 \
    --dashboard-agent-listen-port=52366 "${both[@]}" >>ray.log
"$@"
