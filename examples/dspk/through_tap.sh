#!/usr/bin/env bash
# Starts the reference worker and a tap, runs client.py through the tap, and exits with the tap's verdict.
set -euo pipefail

exec 3< <(exec servecheck worker --profile tiny)
worker=$!
trap 'kill $worker ${tap:-} 2>/dev/null || true' EXIT
read -r worker_url <&3

exec 4< <(exec servecheck tap --worker "$worker_url" --capture session.jsonl)
tap=$!
read -r tap_url <&4

python "$(dirname "$0")/client.py" "$tap_url"

kill -TERM $tap
cat <&4
wait $tap
