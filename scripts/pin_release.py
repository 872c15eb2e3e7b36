"""Writes tests/compat/released: what the released version computes and stores.

This was run once, with an interpreter that imported vidtune from a checkout of the released commit, d89a86d.
Existing pins are never regenerated: they stand for what users already have. The script is kept as the record of
how they were made. It imports that commit's inner modules, and refuses to write over the folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import vidtune

COMMIT = "d89a86d"
CHECKOUT = Path(vidtune.__file__).parents[2]
COMPAT = Path(__file__).resolve().parents[1] / "tests" / "compat"
OUT = COMPAT / "released"
# As long as the scratch folder's name, so that replacing one with the other leaves tar files whole.
STORED_ROOT = "/data/release"

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
sys.path[:0] = [str(COMPAT), str(CHECKOUT / "tests")]

import harness  # noqa: E402
import miniatures  # noqa: E402
import released_support as support  # noqa: E402

FOLDER = ["data=folder", "data.path=clips", "data.holdout_path=held-out"]
WATCHED = ["validation.levels=2"]
PROMPTED = ["validation.prompts=['a ball']", "validation.inference_steps=2", "validation.size=[32,32]"]
COSINE = ["optim.schedule=cosine", "optim.warmup_steps=2"]
LORA = ["select=lora", "select.rank=2", "optim.lr=1e-2"]
# A larger epsilon keeps Adam from magnifying the rounding in gradients that are nearly zero.
SMALL = [*LORA, "select.patterns=[attn1.to_v]", "optim.eps=1e-4"]
RESUMED = [*SMALL, *COSINE, "select.dropout=0.1", "ema.decay=0.8"]
CURVES = {
    "wan_t2v-full": ["train.batch_size=3", "train.micro_batch=2", *COSINE, "ema.decay=0.8"],
    "wan_t2v-lora": [*LORA, "select.dropout=0.2", "train.condition_dropout=0.3"],
    "cogvideox_t2v-full": ["train.seed=3"],
    "cogvideox_t2v-lora": [*LORA, *COSINE, "select.dropout=0.2", "ema.decay=0.8"],
    "easyanimate_t2v-full": [*COSINE],
    "easyanimate_t2v-lora": [*LORA, "train.batch_size=3", "train.micro_batch=2", "ema.decay=0.8"],
    "svd_i2v-full": ["optim.lr=1e-4", "ema.decay=0.8"],
    "svd_i2v-lora": [*LORA, *COSINE, "optim.lr=1e-3", "select.dropout=0.2"],
}
STOP = 3


def job(miniature, *overrides):
    """Eight steps of two micro-batches on two buckets. Later overrides replace earlier ones."""
    side = 64 if "ti2v" in miniature else 32
    # These are the shortest videos that each family takes. Learned positions allow only one size.
    frames = {"svd": 3, "cogvideox": 9}.get(miniature.partition("_")[0], 5)
    wide = "" if miniature == "cogvideox_i2v" else f",[{side},{2 * side}]"
    presets = {"wan_t2v_two_experts": "wan22_a14b", "wan_i2v_two_experts": "wan22_a14b_i2v"}
    usual = [
        f"model={presets.get(miniature, miniatures.preset(miniature))}",
        "model.weights=miniature",
        f"model.miniature={miniature}",
        "precision=fp32",
        f"data.buckets=[[{side},{side}]{wide}]",
        f"data.frames={frames}",
        "data.fps=8",
        "data.variants=2",
        "data.cache_dir=cache",
        "train.steps=8",
        "train.batch_size=2",
        "optim.lr=1e-3",
        "run.rehearse=false",
        "run.export=false",
        "memory.plan=false",
    ]
    return list({text.partition("=")[0]: text for text in (*usual, *overrides)}.values())


def write(name, value):
    (OUT / f"{name}.json").write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def figures(run):
    names = ("loss", "grad_norm", "lr", "val_loss")
    return {name: {line["step"]: line[name] for line in run.metrics if name in line} for name in names}


def trained(overrides):
    return support.train(vidtune.compose(*overrides, f"run.dir={tempfile.mkdtemp(dir='.')}"))


def write_clips():
    """The clips share two captions, since encoded text is most of a cache's size."""
    for number, size in enumerate([(32, 32), (32, 64), (32, 32), (32, 64)]):
        harness.write_clip(Path(f"clips/{number}.mp4"), ("a ball", "a cube")[number // 2], 12, size, seed=number)
    harness.write_clip(Path("held-out/clip.mp4"), "a ball", 12, seed=9)


def pin_curves():
    cases = {name: job(name.partition("-")[0], *FOLDER, *WATCHED, *extra) for name, extra in CURVES.items()}
    write("curves", {name: {"overrides": one, "figures": figures(trained(one))} for name, one in cases.items()})
    cached = {name: one for name, one in cases.items() if name.endswith("full")}
    cached["wan_t2v-prompted"] = [*cases["wan_t2v-full"], *PROMPTED]
    for overrides in cached.values():
        support.cache(vidtune.compose(*overrides))
    write("cached", cached)


def pin_keys():
    brief = ["data=folder", "data.path=clips", "train.steps=2"]
    cases = {name: job(name, *brief) for name in miniatures.ALL}
    cases["wan_ti2v_image"].append("model.options.task=i2v")
    cases["wan_i2v-tiled"] = job("wan_i2v", *brief, "memory.vae=tiled")
    cases["wan_t2v-prompted"] = job("wan_t2v", *brief, *PROMPTED)
    cases["svd_i2v-noise"] = job("svd_i2v", *brief, "train.condition_noise=0.05")
    pins = {}
    for name, overrides in cases.items():
        folder = Path(tempfile.mkdtemp(dir="."))
        support.cache_placeholders(vidtune.compose(*overrides, f"data.cache_dir={folder}"))
        entries = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.safetensors"))
        pins[name] = {"overrides": overrides, "entries": entries}
    write("keys", pins)


def pin_shard():
    encoding = job("wan_t2v", "data=folder", "data.path=clips", "data.shards_out=shard")
    support.cache(vidtune.compose(*encoding))
    overrides = job("wan_t2v", *LORA, "data=webdataset", "data.path=shard", "train.condition_dropout=0.3")
    write("shard", {"encoded_with": encoding, "overrides": overrides, "figures": figures(trained(overrides))})


def pin_resumes():
    Path("raw").mkdir()
    for shard, numbers in enumerate(["01", "23", "12"]):
        with tarfile.open(f"raw/{shard}.tar", "w") as tar:
            for name in (f"{number}.{suffix}" for number in numbers for suffix in ("mp4", "txt")):
                tar.add(f"clips/{name}", f"{shard}{name}")
    support.cache(
        vidtune.compose(*job("wan_t2v", "data=webdataset", "data.path=raw", "data.shards_out=streamed/shards"))
    )
    stream = ["data=webdataset", "data.path=streamed/shards", "data.shuffle_buffer=4"]
    pins = {}
    for name, data in {"streamed": stream, "listed": [*FOLDER, *WATCHED]}.items():
        overrides = job("wan_t2v", *RESUMED, *data)
        run = harness.Jobs(None, None, None).witnessed(vidtune.compose(*overrides, f"run.dir={name}/run"), STOP)
        harness.runs.record(run, status="interrupted")  # The command line does this when its job has stopped.
        Path(f"{name}/run.seen0").unlink()
        unbroken = trained(overrides)
        for stem in ("weights", "ema"):
            shutil.copy(unbroken.checkpoints[-1] / f"{stem}.safetensors", f"{name}/unbroken-{stem}.safetensors")
        pins[name] = {"stopped_at": STOP, "figures": figures(unbroken)}
    write("resumes", pins)


def answer_of(arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "vidtune", *arguments, "--json"]))


def pin_sweep():
    arguments = ["-m", *job("wan_t2v", *FOLDER, *WATCHED, *PROMPTED, *SMALL, "train.steps=2", "optim.lr=0.01,0.1")]
    folder = Path(answer_of(arguments)["dir"])
    table = vidtune.load_runs(folder).astype({"dir": str})
    rows = json.loads(table.to_json(orient="index", double_precision=15))
    for row in rows.values():
        run = vidtune.Run(Path(row["dir"]))
        row |= {"dir": run.dir.name, "val_loss": run.result["val_loss"]}  # The table's JSON drops the last digit.
    write("sweep", {"arguments": arguments, "rows": rows})


def pin_plan():
    hardware = ["hardware.gpus=2", "hardware.gpu_gib=24", "hardware.host_gib=64"]
    arguments = ["plan", "model=wan1_3b", "select=lora", "data.frames=17", *hardware]
    write("plan", {"arguments": arguments, "answer": answer_of(arguments)})


def pin_interface():
    # The tests read these files as they are imported.
    for name in ("api", "adapters", "verbs", "config"):
        write(name, {"presets": {}})
    import test_released_interface as interface

    from vidtune.cli.usage import VERBS
    from vidtune.config.search import group_options
    from vidtune.models import cogvideox, easyanimate, svd, wan

    write("api", {name: interface.describe(getattr(vidtune, name)) for name in vidtune.__all__})
    adapters = (wan.Wan, cogvideox.CogVideoX, easyanimate.EasyAnimate, svd.SVD)
    write("adapters", {f"{one.__module__}.{one.__name__}": interface.parameters_of(one) for one in adapters})
    write("verbs", {verb: interface.flags_of(verb) for verb in VERBS})
    config = vidtune.compose()
    composed, presets = interface.values_of(config), {}
    needs = {f"data={name}": ["data.path=clips"] for name in ("folder", "manifest", "webdataset", "webvid")}
    needs |= {"select=regex": ["select.patterns=[attn1]"], "precision=fp8": ["select=lora"]}
    needs |= {"precision=nf4": ["select=lora"]}
    for group, options in group_options().items():
        for option in options:
            overrides = [f"{group}={option}", *needs.get(f"{group}={option}", ())]
            values = interface.values_of(vidtune.compose(*overrides))
            changes = {key: value for key, value in values.items() if value != composed[key]}
            presets.setdefault(group, {})[option] = {"overrides": overrides, "changes": changes}
    write("config", {"schema": interface.values_of(type(config)()), "composed": composed, "presets": presets})


def store(*folders):
    """Copies the folders without locks, without notes that are keyed by a path, and without this machine's paths."""
    for path in (path for folder in folders for path in Path(folder).rglob("[!.]*") if path.is_file()):
        data = path.read_bytes()
        if "memo" in path.parts and not isinstance(json.loads(data)[1], dict):
            continue
        stored = data.replace(bytes(Path.cwd()), STORED_ROOT.encode())
        if path.name == "multirun.yaml":
            stored = stored.replace(bytes(CHECKOUT), b"/opt/vidtune")
        assert stored == data or "checkpoints" not in path.parts, f"{path} would no longer match its SHA256SUMS."
        (OUT / path).parent.mkdir(parents=True, exist_ok=True)
        (OUT / path).write_bytes(stored)


def main():
    if not subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True).startswith(COMMIT):
        sys.exit(f"vidtune is imported from {CHECKOUT}, which is not at the released commit {COMMIT}.")
    if OUT.exists():
        sys.exit(f"{OUT} exists, and pins are never regenerated.")
    OUT.mkdir()
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as scratch:
        assert len(scratch) == len(STORED_ROOT)
        os.chdir(scratch)
        os.environ["VIDTUNE_CACHE"] = f"{scratch}/cache"
        write_clips()
        for pin in (pin_interface, pin_keys, pin_shard, pin_resumes, pin_curves, pin_sweep, pin_plan):
            pin()
        store("clips", "held-out", "cache", "shard", "streamed", "listed", "multirun")


if __name__ == "__main__":
    main()
