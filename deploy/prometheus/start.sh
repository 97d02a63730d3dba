#!/bin/sh
# Starts Compose's Prometheus. If the server has an API key, the scrapes send it.
set -eu
work=$(mktemp -d)
cp "$(dirname "$0")"/*.yml "$work"
if [ -n "${EMBSERVE_API_KEY:-}" ]; then
  printf %s "$EMBSERVE_API_KEY" >"$work/api-key"
  echo "    authorization: {credentials_file: api-key}" >>"$work/prometheus.yml"
fi
exec prometheus --config.file "$work/prometheus.yml" "$@"
