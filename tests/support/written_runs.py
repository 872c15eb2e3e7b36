"""Run folders that are written by hand, so that the right ranking and the right figures are known."""

import json

import numpy as np

from vidtune.config.schema import Config
from vidtune.config.values import to_yaml
from vidtune.data import video
from vidtune.runs import records
from vidtune.runs.records import SweepJob

HOSTILE = """<script>document.title="broken"</script><img src=x onerror='alert(1)'> & "{{ 7*7 }}" 猫"""
CLIPS = [0.2, 0.9, 0.4, 1.5]


def write_run(folder, losses=CLIPS, *, lr=1e-4, seed=0, status="completed", size=(64, 64), prompt=None, steps=(0, 20)):
    config = Config()
    config.optim.lr, config.train.seed, config.data.size, config.run.dir = lr, seed, list(size), str(folder)
    config.data.trigger = prompt
    SweepJob([f"optim.lr={lr}", f"train.seed={seed}", "select=full"], "launch").write(folder)
    (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    result = {"format_version": 1, "status": status, "step": 20, "trainable_parameters": 1234, "host_peak_gib": 0.75}
    (folder / "result.json").write_text(json.dumps(result))
    lines = [{"step": n, "loss": 1 / n, "lr": lr, "grad_norm": None, "seconds": 0.5} for n in range(1, 21)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for step, values in ((0, [2 * loss for loss in CLIPS]), (20, losses)):
        clips = [records.ClipLoss(f"id{n}", f"{n}.mp4", [loss, loss]) for n, loss in enumerate(values)]
        records.HeldOutRecord(step, [0.25, 0.75], clips).write(folder)
    for step in steps if prompt else ():
        (place := records.sample_folder(folder, step)).mkdir(parents=True)
        video.write(place / "00.mp4", np.full((5, 32, 48, 3), 40 + step, np.uint8), 8)
        records.SampleIndex(place, step, [records.SampleVideo("00.mp4", prompt, None, 0, 8)]).write()
    return folder
