"""Plans the jobs whose memory other trainers have published, with the nearest settings, and compares the verdicts."""

import sys

import vidtune
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.utils import console

# They all recompute whole blocks, and their figures are for training on cached inputs.
_USUAL = "memory.checkpointing=all validation.enabled=false"
_LORA128, _WAN480 = "select=lora select.rank=128", "data.size=[480,832]"
# The source, the settings, the GPUs and their size, and the reported GB: None if it ran out of memory.
REPORTS = [
    ("CogVideo", f"model=cogvideox2b {_LORA128}", 1, 24, 16),
    ("CogVideo", "model=cogvideox2b", 8, 40, 36),
    ("CogVideo", "model=cogvideox2b strategy=zero2_offload", 1, 24, 17),
    ("CogVideo", f"model=cogvideox5b {_LORA128}", 1, 24, 24),
    ("CogVideo", "model=cogvideox5b strategy=zero2_offload", 1, 80, 42),
    ("CogVideo", "model=cogvideox5b strategy=zero2", 8, 80, 42),
    ("CogVideo", "model=cogvideox5b strategy=zero3", 8, 80, 43),
    ("CogVideo", "model=cogvideox5b strategy=zero3_offload", 8, 40, 28),
    ("CogVideo", f"model=cogvideox15_5b {_LORA128} data.size=[768,1360] data.frames=81", 1, 80, 35),
    ("finetrainers", f"model=cogvideox5b {_LORA128} precision=fp8 data.size=[512,768]", 1, 24, 18),
    ("finetrainers", "model=cogvideox5b precision=bf16_pure data.size=[512,768]", 1, 80, 53),
    ("finetrainers", "model=cogvideox2b select=lora select.rank=64 memory.checkpointing=none", 1, 80, 44.3),
    ("finetrainers", "model=cogvideox5b select=lora select.rank=64 memory.checkpointing=none", 1, 80, None),
    ("finetrainers", "model=cogvideox5b select=lora select.rank=64 train.micro_batch=4", 1, 80, 47.8),
    ("finetrainers", "model=cogvideox5b", 1, 80, None),
    (
        "diffusion-pipe",
        "model=wan14b select=lora data.size=[512,512] memory.stream_frozen=true memory.offload_activations=true",
        1,
        24,
        24,
    ),
    ("DiffSynth", f"model=wan14b strategy=zero3 {_WAN480} memory.offload_activations=true", 8, 80, 80),
    ("DiffSynth", "model=wan14b_i2v_720p select=lora strategy=zero2 memory.offload_activations=true", 8, 80, 80),
    ("VideoX-Fun", f"model=wan14b strategy=zero3 {_WAN480} data.cache=false", 8, 80, None),
    ("SVD_Xtend", "model=svd data.size=[320,512] data.frames=16 memory.checkpointing=none", 1, 80, 63),
]


def main() -> None:
    for number in map(int, sys.argv[1:] or range(len(REPORTS))):
        source, settings, gpus, gib, reported = REPORTS[number]
        batch = gpus * (4 if "micro_batch" in settings else 1)
        words = f"{_USUAL} train.batch_size={batch} hardware.gpus={gpus} hardware.gpu_gib={gib} {settings}".split()
        config = vidtune.compose(*{word.partition("=")[0]: word for word in words}.values())
        planned = sum(
            item.size
            for item in Planner.open(config, machine_for(config)).training(config)
            if item[:2] == ("training", "gpu")
        )
        verdict = "agrees" if (planned <= gib * GIB) == (reported is not None) else "DIFFERS"
        console.say(
            f"{source}, {gpus}×{gib}: reported {reported or 'OOM'}, planned {planned / GIB:.1f}, {verdict}: {settings}"
        )


if __name__ == "__main__":
    main()
