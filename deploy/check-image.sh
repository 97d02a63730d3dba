#!/usr/bin/env bash
# Builds the CPU image with no Docker engine, runs it as its own user on a read-only root, and sends
# it HTTP and gRPC requests on loopback. Run it as root, with buildah, debootstrap, curl, jq and
# python3.
#
#   TORCH_WHEEL    a wheel of torch to install, instead of the Dockerfile's download
#   PYTHON_PREFIX  a Python installation to put in the base, if that wheel isn't for Debian's Python
#   CA_BUNDLE      the certificates that pip trusts; by default the host's
#   BASE_IMAGE     made by debootstrap unless buildah has it already; `buildah rmi` makes it anew
#   IMAGE          the name of the result
#
# `check-image.sh run` checks the last image again, without building.
set -euo pipefail
cd "$(dirname "$0")/.."

BASE_IMAGE=${BASE_IMAGE:-localhost/embserve-base${PYTHON_PREFIX:+-own-python}}
IMAGE=${IMAGE:-localhost/embserve}
CA_BUNDLE=${CA_BUNDLE:-/etc/ssl/certs/ca-certificates.crt}
REQUEST='{"inputs": [
  {"name": "user", "datatype": "BYTES", "shape": [1], "data": ["u17"]},
  {"name": "item", "datatype": "BYTES", "shape": [3], "data": ["m3", "m14", "m15"]}]}'

buildah() { command buildah --storage-driver vfs "$@"; }
fail() { echo "error: $*" >&2 && exit 1; }

scratch=$(mktemp --directory)
container='' server=''
clean_up() {
  [[ -z $server ]] || kill -KILL "$server" 2>/dev/null || true
  [[ -z $container ]] || buildah rm "$container" >/dev/null
  rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

make_base() {
  local root=$scratch/base
  debootstrap --variant=minbase ${PYTHON_PREFIX:+--include=libffi8,libsqlite3-0} trixie "$root"
  rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
  if [[ -n ${PYTHON_PREFIX:-} ]]; then
    (cd "$PYTHON_PREFIX" && tar --create --exclude=site-packages --exclude=test --exclude='*.a' \
      bin/python3* include lib) | tar --extract --directory "$root/usr/local"
    ldconfig -r "$root"
  fi
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$root" /
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
  buildah commit --quiet --rm "$container" "$BASE_IMAGE"
  container=''
}

build() {
  local options=(--volume "$CA_BUNDLE:/run/ca.crt:ro" --build-arg PIP_CERT=/run/ca.crt)
  if [[ -n ${TORCH_WHEEL:-} ]]; then
    local wheel=/run/${TORCH_WHEEL##*/}
    options+=(--volume "$(realpath "$TORCH_WHEEL"):$wheel:ro")
    options+=(--build-arg "TORCH=$wheel" --build-arg TORCH_INDEX_URL=)
  fi
  # Only Docker's format keeps a HEALTHCHECK.
  buildah bud --isolation chroot --pull-never --format docker "${options[@]}" \
    --build-arg "BASE_IMAGE=$BASE_IMAGE" --tag "$IMAGE" .
}

configured() { buildah inspect --type image "$IMAGE" | jq --raw-output ".Docker.config.$1"; }

# Becomes a command in the image, with $volume at /models if that is set. `buildah run` can't make
# a root read-only, so this mounts it in a namespace of its own. Not even /tmp can be written.
# /dev/shm has 64 MiB, which is Docker's default.
exec_inside() {
  local variables
  mapfile -t variables < <(configured 'Env[]')
  # shellcheck disable=SC2016
  exec unshare --mount sh -euc '
    root=$1 volume=$2 && shift 2
    mount --bind --read-only "$root" "$root"
    mount --types proc proc "$root/proc"
    mount --rbind /dev "$root/dev"
    mount --types tmpfs --options size=64m,mode=1777 shm "$root/dev/shm"
    [ -z "$volume" ] || mount --bind --read-only "$volume" "$root/models"
    exec "$@"' - "$root" "${volume:-}" chroot --userspec "$(configured User)" "$root" \
    env --ignore-environment "${variables[@]}" EMBSERVE_HOST=127.0.0.1 "EMBSERVE_PORT=$port" \
    "EMBSERVE_GRPC_PORT=$grpc_port" "$@"
}
inside() { (exec_inside "$@"); }

check_contents() {
  [[ $(inside id -u) != 0 ]] || fail "the image runs as root"
  inside sh -c '! touch /tmp/probe 2>/dev/null' || fail "the root can be written"
  for name in cc c++ gcc g++ clang nvcc; do
    inside sh -c "! command -v $name" || fail "the image holds a compiler"
  done
  inside python3 -c 'import torch; assert torch.version.cuda is None' || fail "torch has CUDA"
  inside python3 -c 'import torch, faiss, pyarrow' || fail "the image lacks the catalog extra"
  inside python3 -c 'import grpc, google.protobuf' || fail "the image lacks the grpc extra"
  [[ $(configured 'Env | any(. == "EMBSERVE_GRPC_PORT=8001")') == true ]] || fail "gRPC is off"
  [[ $(configured 'ExposedPorts | keys | join(" ")') == '8000/tcp 8001/tcp' ]] ||
    fail "the image should expose ports 8000 and 8001"
}

# check_serves MODEL HTTP_WORKERS
check_serves() {
  local model=$1 workers=$2 url=http://127.0.0.1:$port entrypoint health deadline=$((SECONDS + 300))
  mapfile -t entrypoint < <(configured 'Entrypoint[]')
  mapfile -t health < <(configured 'Healthcheck.Test[1:][]')
  ! inside "${health[@]}" 2>/dev/null || fail "the health check passes with no server"
  exec_inside "${entrypoint[@]}" --http-workers "$workers" &
  server=$!
  until inside "${health[@]}" 2>/dev/null; do
    kill -0 "$server" || fail "the server ended"
    ((SECONDS < deadline)) || fail "the server never became healthy"
    sleep 1
  done
  curl --silent --show-error --request POST "$url/v2/repository/index" |
    jq --exit-status --arg model "$model" 'map(.name) == [$model]' >/dev/null ||
    fail "the server should serve $model alone"
  curl --silent --show-error --fail "$url/v2/models/$model/infer" --data "$REQUEST" |
    jq --exit-status --compact-output '.outputs[0] | select(.shape == [3, 1])' ||
    fail "$model gave no scores"
  inside python3 - "127.0.0.1:$grpc_port" "$model" <deploy/check_grpc.py ||
    fail "$model gave no scores over gRPC"
  curl --silent --show-error --fail "$url/metrics" >"$scratch/metrics"
  grep --quiet --line-regexp "embserve_http_workers $workers.0" "$scratch/metrics" ||
    fail "the server should have $workers HTTP workers"
  grep --quiet --line-regexp "embserve_http_worker_restarts_total 0.0" "$scratch/metrics" ||
    fail "an HTTP worker exited"
  kill -TERM "$server"
  wait "$server" || fail "SIGTERM ended the server with $?"
  server=''
}

if [[ ${1:-} != run ]]; then
  buildah inspect --type image "$BASE_IMAGE" &>/dev/null || make_base
  build
fi
container=$(buildah from --pull-never "$IMAGE")
root=$(buildah mount "$container")
read -r port grpc_port < <(python3 -c 'import socket
free = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(each.getsockname()[1] for each in free))')

check_contents
check_serves demo 1
check_serves demo 3
mkdir --parents "$scratch/models/mounted"
cp --recursive models/demo/1 "$scratch/models/mounted/"
chmod --recursive a+rX "$scratch/models"
volume=$scratch/models check_serves mounted 1
echo "$IMAGE passed; its files take $(du --summarize --human-readable "$root" | cut -f1)"
