#!/usr/bin/env bash
# Builds embserve for the active Python, and runs the GPU's tests, the sanitizer and the benchmarks.
# Every part runs even if an earlier one fails. A part whose tool is missing says so, and is left out.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
site=$PWD/build/gpu/site
logs=$PWD/build/gpu/logs
failed=()

has_module() { "$python" -c "import importlib.util as u; assert u.find_spec('$1')" 2>/dev/null; }
left_out() { echo "NOT RUN: $1, because $2 is not installed"; }

# Runs a command in the background, with its output in a log that `finish` prints.
declare -A running
start() {
  "${@:2}" >"$logs/$1.log" 2>&1 &
  running[$1]=$!
}

finish() {
  for name in "${!running[@]}"; do
    wait "${running[$name]}" || failed+=("$name")
    printf '\n== %s, after %d s\n' "$name" $SECONDS
    cat "$logs/$name.log"
  done
  running=()
}

isolation=()
has_module nanobind && has_module scikit_build_core && isolation=(--no-build-isolation)
CUDAARCHS=${CUDAARCHS:-native} EMBSERVE_CUDA=ON "$python" -m pip install --quiet --no-deps --upgrade \
  "${isolation[@]}" --config-settings=build-dir=build/gpu/extension --target "$site" . || exit
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
"$python" -c 'import sys; from embserve.tables import cuda; sys.exit(cuda.why_unusable())' || exit
mkdir -p "$logs"

# Many processes run at once, and each one's idle OpenMP threads would spin on all of the cores.
pytest=(env OMP_NUM_THREADS=1 "$python" -m pytest -q --disable-warnings -p no:cacheprovider)
spread=(--numprocesses $((($(nproc) + 2) / 3)))
start gpu-tests "${pytest[@]}" "${spread[@]}" --dist loadfile -m gpu tests/tables tests/runtime \
  tests/compiler tests/updates tests/recommend tests/serving/test_pausing.py tests/e2e/test_cuda.py
start library-models "${pytest[@]}" --numprocesses 3 -m gpu tests/libraries/test_table.py

# The ordinary tests of these features run again, with every model and server on the GPU.
again=(tests/recommend tests/updates/test_keys.py tests/serving/test_versions.py tests/e2e/test_requests.py)
if has_module torchrec; then
  again+=(tests/training/test_publisher.py tests/convert/torchrec/test_saving.py)
else
  left_out "the tests of TorchRec models" torchrec
fi
start cpu-tests-on-the-gpu env EMBSERVE_DEVICE=cuda "${pytest[@]}" "${spread[@]}" --dist loadfile \
  -m 'not gpu and not slow and not cpu_only' "${again[@]}"

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    # Without torch's allocator, each tensor has bounds of its own.
    start $tool env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool \
      --error-exitcode 1 --kernel-name kns=lookup_kernel "${pytest[@]}" -m gpu \
      tests/tables/test_lookup.py -k 'mixed_features or long_bags or bad_id or bad_offsets'
  done
else
  left_out "the checks for bad accesses and races" compute-sanitizer
fi
finish

# Each benchmark has the machine to itself.
start lookup-benchmark "$python" -m loadtest.lookup_gpu
finish
if command -v wrk >/dev/null; then
  start server-benchmark "$python" -m loadtest.server_gpu
  finish
else
  left_out "the server's benchmark" wrk
fi

if ((${#failed[@]})); then
  echo "FAILED: ${failed[*]}"
  exit 1
fi
