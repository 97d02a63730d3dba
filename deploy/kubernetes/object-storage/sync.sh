#!/bin/sh
# sync.sh SOURCE FOLDER MARKER
# Keeps FOLDER a copy of SOURCE, which is any path of rclone's, and makes MARKER once it first is.
set -eu
source=$1 folder=$2 marker=$3

# As a container's first process, a shell ignores SIGTERM unless it traps it and is in `wait`.
trap 'kill $! 2>/dev/null; exit 0' TERM INT
interruptible() {
  "$@" &
  wait $!
}

while true; do
  # Files arrive one by one, oldest first: tables and composed stages before their version's
  # manifest, and row and item updates in turn. From 1.63, rclone renames each into place once it is
  # whole. It deletes last, and only if nothing failed, so a compacted update or a new catalog is
  # here before the files that it replaces go.
  if interruptible rclone sync "$source" "$folder" --config '' --exclude '.*' --exclude '.*/**' \
    --check-first --order-by modtime --transfers 1 --delete-after; then
    touch "$marker"
  fi
  interruptible sleep "${SYNC_SECONDS:-10}"
done
