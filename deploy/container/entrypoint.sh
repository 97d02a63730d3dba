#!/bin/sh
# Flags alone are flags of `embserve serve`. Anything else is a whole embserve command.
set -eu

case "${1:-}" in
  --version | [!-]*) exec embserve "$@" ;;
esac

if [ -z "${EMBSERVE_REPOSITORY:-}" ]; then
  # A volume counts even if it is empty, so that the demo never hides missing models.
  if mountpoint --quiet /models || [ -n "$(ls -A /models)" ]; then
    export EMBSERVE_REPOSITORY=/models
  else
    export EMBSERVE_DEMO="${EMBSERVE_DEMO:-true}"
  fi
fi
exec embserve serve "$@"
