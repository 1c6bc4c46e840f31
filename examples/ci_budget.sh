#!/bin/sh
# Fail a build whose model has outgrown its budget, and describe the change for the pull request.
#
#   sh ci_budget.sh [MODEL [BASELINE]]
#
# BASELINE is the fxsum-report.json of an earlier run, such as the main branch's.
set -eu
model=${1:-torchvision:resnet50}
baseline=${2:-}

# For a model of your own, add its input here, as in: -i 1x3x224x224
fxsum "$model" -o fxsum-report.json

if [ -n "$baseline" ]; then
    fxsum diff "$baseline" fxsum-report.json -o fxsum-diff.md
fi

# Last, so that the report and the diff are there to read when it fails.
fxsum fxsum-report.json --max-params 30M --max-macs 5G --max-memory 256MiB --strict >/dev/null
