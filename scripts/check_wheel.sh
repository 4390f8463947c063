#!/usr/bin/env bash
# Build the wheel, install it alone in a clean environment, and run the demo outside the checkout.
set -euo pipefail
project="$(cd "$(dirname "$0")/.." && pwd)"
place="$(mktemp -d)"
trap 'rm -rf "$place"' EXIT
cd "$place"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv clean
clean/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$project"
clean/bin/pip install --quiet --constraint "$project/requirements.lock" wheels/streampca-*.whl
clean/bin/streampca demo
grep --quiet 'points to pump3_bearing_temp' streampca-demo.html
