#!/usr/bin/env bash
# Starts a good worker and one with its taps swapped. The second is fast enough, but parity must fail it.
set -euo pipefail
cd "$(dirname "$0")"

exec 3< <(exec servecheck worker --profile tiny --drafter transformer 2>/dev/null)
good=$!
exec 4< <(exec servecheck worker --profile tiny --drafter swapped_taps:SwappedTaps 2>/dev/null)
swapped=$!
trap 'kill $good $swapped' EXIT
read -r good_url <&3
read -r swapped_url <&4

servecheck bench --worker "$swapped_url" --profile tiny --rounds 3 --deadline-ms 2000

code=0
servecheck parity --worker "$swapped_url" --trusted "$good_url" --profile tiny || code=$?
test $code = 1
