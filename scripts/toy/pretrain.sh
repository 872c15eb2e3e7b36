#!/usr/bin/env bash
# Makes model=toy from nothing, in minutes on a GPU: pretrain.sh WORK_FOLDER [overrides for the denoiser's run]
set -euo pipefail
here=$(dirname "$0")
work=${1:?give a folder to work in}

python "$here/clips.py" "$work/clips"
python "$here/base.py" "$work/base"
python -m vidtune --config-dir "$here" model=toy_pretraining precision=fp32 strategy.processes=1 \
    model.path="$work/base" data=folder data.path="$work/clips" run.dir="$work/run" "${@:2}"
echo "To ship it, copy the pipeline in $work/run/export to src/vidtune/models/toy."
