#!/bin/sh
# sync.sh SOURCE FOLDER MARKER
# Keeps FOLDER a copy of SOURCE, which is any path of rclone's, and makes MARKER once it first is.
# If SYNC_MAX_MIB is set, the script copies no file that would fill FOLDER beyond 95% of that size.
set -eu
source=$1 folder=$2 marker=$3

# As a container's first process, a shell ignores SIGTERM unless it traps it and is in `wait`.
# The last job may have ended already, and then `kill` fails.
trap 'kill $! 2>/dev/null || true; exit 0' TERM INT
interruptible() {
  "$@" &
  wait $!
}

# Kubernetes evicts a pod whose volume exceeds its limit. All replicas copy the same bucket, so they
# would all be evicted together. The other 5% is for files being rounded up to whole blocks.
room() {
  [ -n "${SYNC_MAX_MIB:-}" ] || { echo off && return; }
  used=$(du -sk "$folder" | cut -f1)
  left=$((SYNC_MAX_MIB * 1024 * 95 / 100 - ${used:-0}))
  echo "$((left > 0 ? left * 1024 : 1))B"
}

while true; do
  # Files arrive one by one, oldest first: tables and composed stages before their version's
  # manifest, and row and item updates in turn. From 1.63, rclone renames each into place once it is
  # whole. It deletes last, and only if nothing failed, so a compacted update or a new catalog is
  # here before the files that it replaces go.
  if interruptible rclone sync "$source" "$folder" --config '' --exclude '.*' --exclude '.*/**' \
    --check-first --order-by modtime --transfers 1 --delete-after \
    --max-transfer "$(room)" --cutoff-mode cautious; then
    touch "$marker"
  fi
  interruptible sleep "${SYNC_SECONDS:-10}"
done
