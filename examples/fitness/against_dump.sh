#!/usr/bin/env bash
# Dumps the drafts of a drafter that does not speak DSPK, and compares a worker of the same model with them.
set -euo pipefail

python "$(dirname "$0")/write_dump.py" drafts.npz

exec 3< <(exec servecheck worker --profile tiny --drafter transformer 2>/dev/null)
trap "kill $!" EXIT
read -r url <&3

servecheck parity --worker "$url" --trusted drafts.npz --profile tiny
