#!/usr/bin/env bash
# Fuzzes the request decoder or the model loader, under AddressSanitizer and UBSan.
#
#   tests/fuzz/run.sh decoder|loader [SECONDS] [libFuzzer's flags]
#   tests/fuzz/run.sh decoder|loader FINDING    runs that one input again
#
# Needs clang 19 with its runtimes (16 crashes on the bf16 kernel), and the development environment
# with atheris added.
# The corpus and the findings stay in build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/../.."

target=${1:?name what to fuzz: decoder or loader} extent=${2:-600}
shift $(($# > 1 ? 2 : 1))
python=${PYTHON:-python} out=build/fuzz
compiler=${CXX:-$( (echo clang++ && compgen -c clang++-) | sort --version-sort | tail -1)}
# Atheris's runtime lacks the checks of C++ types.
flags=(-O1 -g1 -fno-omit-frame-pointer '-fsanitize=address,undefined,fuzzer-no-link'
  '-fno-sanitize=vptr,function' -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)

build() {
  cmake -S . -B $out -G Ninja --log-level=WARNING -DSKBUILD=ON -DEMBSERVE_CUDA=OFF \
    -DCMAKE_BUILD_TYPE=Debug "-DCMAKE_CXX_FLAGS_DEBUG=${flags[*]}" "-DCMAKE_CXX_COMPILER=$compiler" \
    "-DPython_EXECUTABLE=$(command -v "$python")" "-Dnanobind_DIR=$("$python" -m nanobind --cmake_dir)"
  cmake --build $out --target "$1" --parallel "$(nproc)"
}

case $target in
  decoder)
    build core
    "$compiler" -std=c++20 "${flags[@]}" -fsanitize=fuzzer -Icsrc tests/fuzz/decoder.cpp \
      $out/libcore.a -o $out/decoder
    fuzzer=("$out/decoder" -dict=tests/fuzz/decoder.dict -max_len=2048 -malloc_limit_mb=64)
    seeds=(tests/fuzz/decoder_seeds)
    ;;
  loader)
    build _native
    "$python" -m tests.fuzz.versions $out/versions
    # Python isn't linked to libstdc++, whose `throw` the sanitizer must find as it starts.
    runtime=$("$python" -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
    fuzzer=(env "LD_PRELOAD=$runtime $("$compiler" -print-file-name=libstdc++.so.6)"
      ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2
      "$python" -m tests.fuzz.loader "$out"/_native.*.so "$out/versions"
      -max_len=32 -len_control=0 -use_cmp=0 -reduce_inputs=0 -malloc_limit_mb=2100 -rss_limit_mb=8192)
    seeds=()
    ;;
  *) echo "error: there is no fuzzer '$target': name decoder or loader" >&2 && exit 2 ;;
esac

export UBSAN_OPTIONS=print_stacktrace=1
# Sanitizers fail at start where the kernel randomizes addresses more than they allow for.
fuzzer=(setarch "$(uname -m)" -R "${fuzzer[@]}" -timeout=20)
[[ ! -f $extent ]] || exec "${fuzzer[@]}" "$@" "$extent"
mkdir -p "$out/$target-corpus"
exec "${fuzzer[@]}" -max_total_time="$extent" -artifact_prefix="$out/$target-" -print_final_stats=1 \
  "$@" "$out/$target-corpus" "${seeds[@]}"
