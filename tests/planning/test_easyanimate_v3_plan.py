"""The plan of EasyAnimate V3, whose blocks differ in their attention and whose VAE tiles without being asked to."""

import json

import pytest
import torch

import vidtune
from miniatures import V3
from vidtune.data.buckets import Buckets
from vidtune.denoiser.selection import resolve_selection
from vidtune.models.factory import open_adapter
from vidtune.planning.encoders import FrozenComponents
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.tracing import Tracer, fill_with_fakes
from vidtune.types import Bucket, Clip
from vidtune.utils.torch_compat import fake_tensor_mode

pytestmark = pytest.mark.exhaustive


def test_every_block_is_counted_with_its_own_attention_and_position_tables(folder_of, tmp_path):
    layers, width = 8, 32
    for file in folder_of(V3).rglob("*.json"):
        (copy := tmp_path / file.relative_to(folder_of(V3))).parent.mkdir(exist_ok=True)
        deep = {"num_layers": layers} if file.parent.name == "transformer" else {}
        copy.write_text(json.dumps(json.loads(file.read_text()) | deep))
    job = (f"model.path={tmp_path}", "data.buckets=[[24,64,80]]", "memory.checkpointing=none")
    config = vidtune.compose("model=easyanimate_v3_512", *job)
    planner = Planner.open(config, machine_for(config))

    model = planner.adapter.parts.empty("transformer")
    assert planner.sizes(config).all.total == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    frames, positions, context = 6, 4 * 5, 120 + 8
    tokens = frames * positions
    # Every block attends within a frame, along time and to the context, and then along time or globally by turns.
    keys_per_query = layers * (positions + frames + context) + layers // 2 * (frames + tokens)
    trace = planner.trace(config)
    # Attention is two matmuls forward and four backward.
    assert trace.attention_flops == 6 * 2 * tokens * keys_per_query * width
    assert trace.attention_shape == (1, 4, tokens, width // 4)


@pytest.mark.parametrize("decoding", [False, True])
def test_one_tile_of_a_short_clip_stands_for_the_whole_video(decoding):
    adapter = open_adapter(vidtune.compose("model=easyanimate_v3_512", "model.weights=random").model)
    bucket = Bucket(32, 512, 512)
    vae = adapter.parts.empty("vae")
    with fake_tensor_mode(), torch.no_grad():
        fill_with_fakes(vae)
        clip = Clip(torch.empty(*bucket, 3, dtype=torch.uint8), fps=24)
        with Tracer(gpu=True) as whole:
            if decoding:
                vae.decode(torch.empty(1, *adapter.shapes(bucket)["mean"]), smooth=True)
            else:
                adapter.encode_video({"vae": vae}, clip)
    planned = FrozenComponents(adapter, gpu=True).vae_activations(bucket, tiled=False, decoding=decoding)
    assert whole.peak <= planned < 1.1 * whole.peak


def test_both_recipes_describe_the_same_job():
    large, small = (vidtune.compose(f"experiment=easyanimate_v3_960_1x{gib}") for gib in (80, 24))
    for section in ("model", "select", "data", "train", "optim", "precision"):
        assert getattr(small, section) == getattr(large, section)

    adapter = open_adapter(vidtune.compose("model=easyanimate_v3_960", "model.weights=random").model)
    buckets = Buckets(large.data, adapter.geometry())
    assert (buckets.choose(200, 1080, 1080), buckets.choose(200, 1080, 1920)) == ((144, 960, 960), (144, 720, 1248))
    assert len({bucket[1:] for bucket in buckets.all}) == 40 and not buckets.notices
    with torch.device("meta"):
        model = adapter.parts.empty("transformer")
    selected = resolve_selection(large.select, adapter, model).parameters
    assert sum(model.get_parameter(name).numel() for name in selected) == 1_430_689_568
