#!/usr/bin/env bash
# Trains on a Spot TPU pod, and re-creates the pod after each preemption. From a checkout, on a
# machine that stays online and has gcloud:
#
#   TPU_NAME=nerfool ZONE=us-west4-a launchers/tpu_pod.sh gs://BUCKET/gnt \
#     --config pretrain_gnt:adversarial --config.train.data="(('gs://BUCKET/packed/0-scenes',1,4),)"
#
# The pod runs the checkout's last commit. If the script created the pod, it deletes it on exit.
set -euo pipefail

: "${TPU_NAME:?Set TPU_NAME to the name of the pod.}" "${ZONE:?Set ZONE to its zone.}"
: "${ACCELERATOR_TYPE:=v5litepod-8}" "${RUNTIME_VERSION:=v2-alpha-tpuv5-lite}"
: "${RETRY_SECONDS:=60}" "${MAX_FAILURE_COUNT:=3}" "${MAX_CREATE_ATTEMPTS:=1000}"
: "${HEALTHY_SECONDS:=3600}" # An attempt that lasts this long resets the failure count.
# Holds each host's copy of the collections. /dev/shm/nerfool uses the host's memory instead.
: "${POD_CACHE:=cache}"

if [[ ${1:-} != gs://* ]]; then
  echo "error: The first argument must be a gs:// output directory: a pod loses its disks." >&2
  exit 2
fi
for argument in "$@"; do
  if [[ $argument == --overwrite ]]; then
    echo "error: --overwrite would delete the checkpoints at every restart. Remove it." >&2
    exit 2
  fi
done
train_command=$(printf '%q ' env "NERFOOL_CACHE=$POD_CACHE" \
  .venv/bin/nerfool train --cluster "--config.output_dir=$1" "${@:2}")

run_gcloud() {
  gcloud compute tpus tpu-vm "$1" --zone="$ZONE" --quiet "${@:2}"
}

run_on_all_hosts() {
  run_gcloud ssh "$TPU_NAME" --worker=all --ssh-flag=-oServerAliveInterval=30 --command="$1"
}

get_pod_state() {
  local output
  if output=$(run_gcloud describe "$TPU_NAME" --format='value(state)' 2>&1); then
    tail -n 1 <<<"$output"
  elif [[ $output == *NOT_FOUND* ]]; then
    echo MISSING
  else
    echo "$output" >&2
  fi
}

wait_until_pod_is_ready() {
  local attempt
  for ((attempt = 0; attempt < MAX_CREATE_ATTEMPTS; attempt++)); do
    case $(get_pod_state) in
      READY) return ;;
      # A preempted pod cannot be restarted.
      PREEMPTED | TERMINATED) run_gcloud delete "$TPU_NAME" && continue ;;
      MISSING)
        owns_pod=true # The creation continues even if gcloud is interrupted.
        run_gcloud create "$TPU_NAME" --spot --accelerator-type="$ACCELERATOR_TYPE" \
          --version="$RUNTIME_VERSION" && continue
        ;;
    esac
    sleep "$RETRY_SECONDS"
  done
  return 1
}

# TPU images lack the required Python, which uv downloads as .python-version specifies.
install_package() {
  run_gcloud scp "$archive" "$TPU_NAME:nerfool-jax.tar" --worker=all &&
    run_on_all_hosts 'curl -LsSf https://astral.sh/uv/install.sh | sh &&
      mkdir -p nerfool-jax && cd nerfool-jax && tar -xf ../nerfool-jax.tar &&
      ~/.local/bin/uv venv --allow-existing &&
      ~/.local/bin/uv pip install --reinstall-package nerfool-jax ".[tpu,gcs]"'
}

# After a lost connection, the previous processes may still hold the chips.
run_training() {
  run_on_all_hosts "pkill -KILL -f '[.]venv/bin/nerfool train' || true" &&
    run_on_all_hosts "cd nerfool-jax && $train_command"
}

# shellcheck disable=SC2329 # The trap calls it.
clean_up() {
  rm -f "$archive"
  if $owns_pod; then run_gcloud delete "$TPU_NAME"; fi
}

archive=$(mktemp) owns_pod=false failure_count=0
trap clean_up EXIT
git archive --output="$archive" --format=tar HEAD

while wait_until_pod_is_ready; do
  start_time=$SECONDS
  if install_package && run_training; then exit 0; fi
  sleep "$RETRY_SECONDS" # The state follows a preemption with a delay.
  if [[ $(get_pod_state) != READY ]] || ((SECONDS - start_time > HEALTHY_SECONDS)); then
    failure_count=0
  elif ((++failure_count >= MAX_FAILURE_COUNT)); then
    echo "error: Training failed $failure_count times in a row without a preemption." >&2
    exit 1
  fi
done
echo "error: $TPU_NAME was not ready after $MAX_CREATE_ATTEMPTS attempts." >&2
exit 1
