#!/usr/bin/env bash
# One search as a Slurm job. With aro's environment active, give it the arguments of `aro search`:
#   sbatch --nodes=2 cluster_configs/slurm.sbatch --data my-dataset --out runs/first --budget 100
# Options before the script's name override those below. Without GPUs, give --gres=none.
# Submitting it again, or a requeue, resumes the search.
#SBATCH --job-name=aro
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --mem=32G
#SBATCH --time=8:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
  echo "Error: $1" >&2
  exit 1
}

command -v aro >/dev/null || fail "aro is not on the job's PATH. Activate its environment before sbatch."
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}  # Unset, it would mean other jobs' GPUs too.
if ((SLURM_JOB_NUM_NODES == 1)); then
  exec aro search "$@"  # It starts a private Ray, on loopback.
fi

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

on_nodes() {
  exec srun --nodes="$1" --ntasks="$1" --whole --cpu-bind=none --export=ALL --input=none --kill-on-bad-exit "${@:2}"
}

# Each node prints one line when it is up. Their output ends when they have.
end_nodes() {
  scancel --quiet --signal=INT "$SLURM_JOB_ID" || true
  for output in ${head-} ${workers-}; do cat <&"$output" >/dev/null; done
}
trap end_nodes EXIT

end_search() {
  echo "The cluster at $ip:$port ends with this job. To go on, submit the job again." >&2
  kill "$search" 2>/dev/null || true
  wait "$search"
  exit
}

# This machine's address, as another sees it. Its own name may resolve to loopback.
ip=$(on_nodes 1 --exclude="$SLURMD_NODENAME" printenv SLURM_LAUNCH_NODE_IPADDR)
node=(python -m aro_cluster.tune.cluster.batch_node)
exec {head}< <(on_nodes 1 --nodelist="$SLURMD_NODENAME" "${node[@]}" "$ip")
read -r -u "$head" port || fail "Ray did not start on $SLURMD_NODENAME. The cause is above."
others=$((SLURM_JOB_NUM_NODES - 1))
exec {workers}< <(on_nodes "$others" --exclude="$SLURMD_NODENAME" "${node[@]}" "$ip" "$port")
for _ in $(seq "$others"); do
  read -r -u "$workers" _ || fail "A node could not join Ray at $ip:$port. The cause is above."
done

# The variable keeps the driver from looking for a route to the internet. It has the head's address anyway.
RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 aro search "$@" --address "$ip:$port" &
search=$!
trap end_search TERM # Bash runs a trap at once only while it waits for a background job.
wait "$search"
