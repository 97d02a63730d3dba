#!/usr/bin/env bash
# Builds embserve for the active Python, then runs the GPU tests, the benchmark and the sanitizer.
# The kernel and model tests need only torch, NumPy and pytest; the server's skip without FastAPI.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$PWD/build/gpu/site

isolation=()
if "$python" -c 'import nanobind, scikit_build_core' 2>/dev/null; then
  isolation=(--no-build-isolation)
fi
EMBSERVE_CUDA=ON "$python" -m pip install --quiet --no-deps --upgrade "${isolation[@]}" \
  --config-settings=build-dir=build/gpu/extension --target "$site" .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import sys; from embserve.tables import cuda; sys.exit(cuda.why_unusable())'

"$python" -m pytest -q -m gpu tests/tables tests/runtime tests/serving/test_pausing.py tests/e2e/test_cuda.py \
  tests/recommend/test_on_device.py

"$python" -m loadtest.lookup_gpu

# Without torch's allocator, each tensor has bounds of its own.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=lookup_kernel "$python" -m pytest -q -m gpu tests/tables/test_lookup.py \
    -k 'mixed_features or long_bags or bad_id or bad_offsets'
}
if command -v compute-sanitizer >/dev/null; then
  sanitize racecheck &
  sanitize memcheck
  wait $!
else
  echo "compute-sanitizer is not installed, so it was not run"
fi
