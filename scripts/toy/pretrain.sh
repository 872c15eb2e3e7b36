#!/usr/bin/env bash
# Makes model=toy, in minutes on a GPU: pretrain.sh WORK_FOLDER
set -euo pipefail
here=$(dirname "$0")
work=${1:?give a folder to work in}

train() {
    python -m vidtune --config-dir "$here" model=toy_pretraining precision=fp32 strategy.processes=1 data=folder "$@"
}

python "$here/base.py" "$work/base"
python "$here/clips.py" "$work/night" --videos 384 --grid 4
train model.path="$work/base" data.path="$work/night" run.dir="$work/first"

# Having seen only night, the toy would lose its shapes while it learned any other look.
python "$here/clips.py" "$work/mixed" --videos 288 --indoors 288 --grid 2
train model.path="$work/first/export" data.path="$work/mixed" run.dir="$work/second" \
    'data.size=[128,128]' train.batch_size=8 train.steps=2200 optim.lr=2e-3
echo "To ship it, copy the pipeline in $work/second/export to src/vidtune/models/toy."
