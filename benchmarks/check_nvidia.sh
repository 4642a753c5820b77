#!/usr/bin/env bash
# Checks, sanitizes and times a built wheel on an NVIDIA GPU, with no network.
# Needs a Python with pip and JAX for CUDA, and compute-sanitizer. See docs/nvidia.md.
set -uo pipefail

if [[ $# -lt 1 || $# -gt 2 || ! -f $1 ]]; then
  echo "usage: $0 WHEEL [FOLDER_FOR_LOGS]" >&2
  exit 2
fi
python=${PYTHON:-python3}
sanitizer=${COMPUTE_SANITIZER:-compute-sanitizer}
# The checks run side by side and the benchmark after them, so all ends within twice this.
limit=${STEP_SECONDS:-270}
for program in "$python" "$sanitizer"; do
  command -v "$program" > /dev/null || { echo "$0: $program is not on the PATH" >&2; exit 2; }
done
python=$(realpath -s "$(command -v "$python")")
sanitizer=$(realpath -s "$(command -v "$sanitizer")")

mkdir -p "${2:-build/nvidia}" || exit 2
logs=$(realpath "${2:-build/nvidia}")
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null; rm -rf "$work"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --disable-pip-version-check \
  --root-user-action=ignore --target "$work" "$1" || exit 2

# Python looks here first, so that it finds the wheel and never the checkout's own package.
cd "$work" || exit 2
ln -s "$checkout/tests" tests
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

steps=() pids=()
start() {
  steps+=("$1")
  attempt "$work/$1.log" "${@:2}" &
  pids+=($!)
}

# A sanitizer that starts beside others sometimes crashes after its first line, before the program
# has printed anything. Only that is tried again.
attempt() {
  local end=$((SECONDS + limit)) status
  trap 'kill $! 2> /dev/null; exit 143' TERM
  for _ in 1 2 3; do
    status=0
    timeout --kill-after=5 $((end > SECONDS ? end - SECONDS : 1)) "${@:2}" > "$1" 2>&1 &
    wait $! 2> /dev/null || status=$?
    [[ $status == 139 && $(grep -v '^timeout: ' "$1") == "========= COMPUTE-SANITIZER" ]] || break
  done
  return $status
}

failed=0
finish() {
  for index in "${!steps[@]}"; do
    local name=${steps[index]} status=0
    wait "${pids[index]}" || status=$?
    # The steps of one tool share a log.
    { echo "== $name"; cat "$work/$name.log"; } >> "$logs/${name%%-*}.log"
    case $status in
      0) echo "$name: passed by $SECONDS s" ;;
      124 | 137) echo "$name: FAILED, stopped after $limit s" ;;
      *) echo "$name: FAILED with status $status" && tail -n 15 "$work/$name.log" ;;
    esac
    ((status == 0)) || failed=1
  done
  steps=() pids=()
}

# XLA makes calls that it expects to fail, and our own are all checked, so the driver's errors are
# not the sanitizer's to report. XLA's trial runs and graphs would only slow it down, and an
# allocation for each buffer lets memcheck see its ends.
sanitize() {
  local allocator=default
  [[ $1 == memcheck ]] && allocator=platform
  start "$1-$2" env XLA_PYTHON_CLIENT_ALLOCATOR=$allocator \
    XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=" \
    "$sanitizer" --tool "$1" --error-exitcode 3 --report-api-errors no --print-limit 20 \
    "$python" "${@:3}"
  sleep "${STAGGER_SECONDS:-1}"
}

rm -f "$logs"/{info,check,memcheck,racecheck,bench}.log
"$python" -m jax_devops info | tee "$logs/info.log"
check=(-m jax_devops check --backend cuda)
# Without a GPU this says why. With one, the driver starts to cache the code that it compiles.
"$python" "${check[@]}" --quick --op relu --dtype float32 > /dev/null || exit

start check "$python" "${check[@]}"
# The tests' own cases are small, and aim at every kernel and the edges of its tiles.
# The sanitizers do most of their work on the host.
shards=$(($(nproc) >= 16 ? 4 : 2))
for ((shard = 0; shard < 2 * shards; ++shard)); do
  sanitize racecheck "cases$shard" -m tests.gpu cuda $shard $((2 * shards)) --unchecked
done
for ((shard = 0; shard < shards; ++shard)); do
  sanitize memcheck "cases$shard" -m tests.gpu cuda $shard $shards
done
sanitize memcheck float32 "${check[@]}" --dtype float32
sanitize memcheck bfloat16 "${check[@]}" --dtype bfloat16
finish

start bench "$python" -m jax_devops bench --backend cuda
finish
cat "$logs/check.log" "$logs/bench.log"
if ((failed)); then echo "FAILED; the logs are in $logs"; else echo "Passed in $SECONDS s"; fi
exit $failed
