"""Times vidtune against a stock loop and DiffSynth-Studio, on the same weights, shapes, dtypes and trainable set.

    pip install --no-deps --target peer diffsynth einops
    python benchmarks/speed.py --peer peer

`default` is vidtune with no speed or memory flags. Contenders take turns, each in a fresh process. On CUDA the models
are full-size, with random weights.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from workloads import Workload, python

import vidtune
from vidtune.denoiser.precision import DTYPE_NAMES
from vidtune.planning.plan import this_machine
from vidtune.planning.planner import Planner
from vidtune.utils import console

HERE, CUDA = Path(__file__).parent, torch.cuda.is_available()
WORKLOADS = {
    "wan": Workload("wan", (81, 480, 832)) if CUDA else Workload("wan", (17, 288, 480), 256, 4),
    "cogvideox": Workload("cogvideox", (49, 480, 720)) if CUDA else Workload("cogvideox", (17, 288, 480), 256, 4),
    "easyanimate": Workload("easyanimate", (49, 384, 672)) if CUDA else Workload("easyanimate", (17, 288, 480), 256, 4),
    "svd": Workload("svd", (14, 576, 1024)) if CUDA else Workload("svd", (8, 192, 256), 64, 1),
}
OURS = {
    "default": (),
    "unchecked": ("memory.checkpointing=none",),
    "compiled": ("speed.compile=true", f"memory.checkpointing={'matmuls' if CUDA else 'none'}"),
}
# Meant for ten minutes on an H100, on which the larger models do not fit for full training.
GPU_ROWS = ["wan:lora:stock,peer,default,compiled", "wan:full:stock,default", "cogvideox:lora:stock,default"]
GPU_ROWS += ["easyanimate:lora:stock,default", "svd:full:stock,default"]
_ON_CPU = dict.fromkeys(WORKLOADS, "stock,default,compiled") | {"svd": "stock,default,unchecked"}
_ON_CPU["wan"] += ",peer"
CPU_ROWS = [f"{family}:{select}:{names}" for family, names in _ON_CPU.items() for select in ("lora", "full")]
# The first steps allocate, tune and compile.
WARM_UP = 2
MATMULS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::convolution", "aten::convolution_backward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=GPU_ROWS if CUDA else CPU_ROWS, help="FAMILY:SELECT:CONTENDER,…")
    parser.add_argument("--peer", type=Path, help="a folder with diffsynth in it; without one the peer is left out")
    parser.add_argument("--rounds", type=int, default=1 if CUDA else 2)
    parser.add_argument("--steps", type=int, default=3 if CUDA else 4, help="timed in each round")
    parser.add_argument("--set", action="append", default=[], help="an override for vidtune's contenders")
    parser.add_argument("--profile", action="store_true", help="show how much of a step is attention and matmuls")
    parser.add_argument("--folder", type=Path, help="keeps caches from one call to the next")
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if CUDA else f"CPU, {torch.get_num_threads()} threads"
    console.say(f"{device}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        for row in options.rows:
            Race(*row.split(":"), (options.folder or Path(name)).absolute(), options).run()


class Race:
    def __init__(self, family: str, select: str, names: str, folder: Path, options: argparse.Namespace) -> None:
        self.title, self.folder, self.options = f"{family}, {select}", folder, options
        self.names = [name for name in names.split(",") if name != "peer" or options.peer]
        own = (
            f"select={select}",
            f"train.steps={WARM_UP + options.steps}",
            "train.batch_size=1",
            "strategy.processes=1",
        )
        self.overrides = [*WORKLOADS[family].overrides(folder), *own]
        self.config = vidtune.compose(*self.overrides, "memory.checkpointing=none")
        self.planner = Planner.open(self.config, this_machine(self.config))

    def run(self) -> None:
        results: dict[str, list[dict]] = {name: [] for name in self.names}
        for _ in range(self.options.rounds):
            for name in list(results):
                try:
                    results[name].append(self.ours(name) if name in OURS else getattr(self, name)())
                except RuntimeError as error:
                    console.say(f"{self.title}: {name} failed: {error}")
                    del results[name]
        counts = {one["trainable"] for some in results.values() for one in some}
        assert len(counts) <= 1, f"The contenders train different numbers of parameters: {counts}"
        self.report(results)

    def stock(self) -> dict:
        return json.loads(python(HERE / "speed_stock.py", *self.overrides))

    def ours(self, name: str) -> dict:
        run = vidtune.Run(self.folder / "run")
        shutil.rmtree(run.dir, ignore_errors=True)
        # One step more than is timed, since the last one saves.
        steps = WARM_UP + self.options.steps + 1
        overrides = [*self.overrides, f"train.steps={steps}", f"run.dir={run.dir}", "run.export=false", *OURS[name]]
        if self.options.profile:
            overrides.append(f"speed.profile_step={steps}")
        python("-m", "vidtune", *{text.partition("=")[0]: text for text in (*overrides, *self.options.set)}.values())
        lines, result = [line for line in run.metrics if "loss" in line][:-1], run.result
        waits = [line.get("data_wait", 0) / line["seconds"] for line in lines[WARM_UP:]]
        note = f"{result.get('attention')}; data wait {statistics.median(waits):.2%}"
        if self.options.profile:
            attention, matmuls = time_shares(run.dir / "profile.json.gz")
            note += f"; {attention:.0%} of the step in attention, {matmuls:.0%} in matmuls"
        return {
            "seconds": [line["seconds"] for line in lines],
            "gib": result["gpu_peak_gib" if CUDA else "host_peak_gib"],
            "trainable": result["trainable_parameters"],
            "note": note,
        }

    def peer(self) -> dict:
        adapter, folder, dtype = self.planner.adapter, self.folder / "peer", self.planner.precision(self.config).compute
        config, shapes = adapter.config, adapter.shapes(self.planner.bucket)
        folder.mkdir(exist_ok=True)
        weights = adapter.parts.load_model(adapter.denoiser, dtype).state_dict()
        save_file(
            {adapter.original_name(name): value for name, value in weights.items()}, folder / "weights.safetensors"
        )
        model = {key: config[key] for key in ("ffn_dim", "text_dim", "freq_dim", "eps", "patch_size", "num_layers")}
        model |= {
            "dim": config.num_attention_heads * config.attention_head_dim,
            "num_heads": config.num_attention_heads,
        }
        job = {
            "model": model | {"in_dim": config.in_channels, "out_dim": config.out_channels, "has_image_input": False},
            "inputs": {"input_latents": shapes["mean"], "context": shapes["text"]},
            "dtype": str(dtype).removeprefix("torch."),
            "mixed_precision": "no" if dtype == torch.float32 else DTYPE_NAMES[dtype],
            "rank": self.config.select.rank,
            "steps": self.config.train.steps,
        }
        (folder / "job.json").write_text(json.dumps(job))
        path = os.pathsep.join([str(self.options.peer.absolute()), os.environ.get("PYTHONPATH", "")])
        return json.loads(python(HERE / "speed_peer.py", folder, env={"PYTHONPATH": path}))

    def report(self, results: dict[str, list[dict]]) -> None:
        planner, card = self.planner, self.planner.machine.gpu_spec
        tokens, trace = (
            planner.adapter.tokens(planner.adapter.shapes(planner.bucket)["mean"][1:]),
            planner.trace(self.config),
        )
        flops = trace.attention_flops + trace.other_flops
        times = {name: [s for one in some for s in one["seconds"][WARM_UP:]] for name, some in results.items()}
        rows = []
        for name, seconds in times.items():
            middle, base, last = statistics.median(seconds), times.get("stock", seconds), results[name][-1]
            spread = f"{min(base) / max(seconds):.2f}–{max(base) / min(seconds):.2f}"
            ratio = f"{statistics.median(base) / middle:.2f} ({spread})"
            use = f"{flops / middle / card.teraflops / 1e12:.0%}" if card else ""
            note = last.get("note", "")
            rows.append((name, f"{middle:.3f}", f"{tokens / middle:,.0f}", f"{last['gib']:.2f}", ratio, use, note))
        share = f"{trace.attention_flops / flops:.0%} of it attention"
        console.say(f"\n{self.title}, {planner.bucket}: {tokens:,} tokens, {flops / 1e12:.3g} TFLOP, {share}")
        console.say(
            f"{planner.precision(self.config)}; the stock loop's attention: {default_kernel(planner, self.config)}"
        )
        console.table(("", "s/step", "tokens/s", "peak GiB", "× stock (range)", "MFU", ""), rows)


def time_shares(profile: Path) -> tuple[float, float]:
    """Returns the shares of a profiled step that pass in attention kernels, and in matmuls and convolutions."""
    events = json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]
    operators = [event for event in events if event.get("cat") == "cpu_op"]
    # On a GPU the time passes in kernels, each of which has the id of the operator that launched it.
    work = [event for event in events if event.get("cat") == "kernel"] if CUDA else operators
    names = {event["args"]["External id"]: event["name"] for event in operators}
    attention, matmuls = [], []
    for event in work:
        name = names.get(event["args"].get("External id"), "")
        # On a CPU, the operator whose name has no leading underscore only calls the kernel's own.
        if ("attention" in name or "flash" in name) if CUDA else name.startswith("aten::_scaled_dot_product"):
            attention.append(event)
        elif name in MATMULS or (CUDA and "conv" in name):
            matmuls.append(event)
    step = max(event["ts"] + event["dur"] for event in work) - min(event["ts"] for event in work)
    return covered_time(attention) / step, covered_time(matmuls) / step


def covered_time(events: list[dict]) -> float:
    """Counts each moment once. Under selective checkpointing, an operator is recorded a second time inside itself."""
    total = end = 0.0
    for start, stop in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0, stop - max(start, end))
        end = max(end, stop)
    return total


def default_kernel(planner: Planner, config) -> str:
    shape, dtype = planner.trace(config).attention_shape, planner.precision(config).compute
    query = torch.empty(shape, dtype=dtype, device="cuda" if CUDA else "cpu", requires_grad=True)
    return torch.nn.attention.SDPBackend(torch._fused_sdp_choice(query, query, query)).name.lower()


if __name__ == "__main__":
    main()
