"""LoRAs for the Wan miniatures, written as each trainer writes them. No name here comes from vidtune's own tables."""

import json

import torch
from safetensors.torch import load_file, save_file

# A subset of the layers, by diffusers' name: Wan's own name, and the numbers of outputs and inputs.
LAYERS = {
    "blocks.0.attn1.to_q": ("blocks.0.self_attn.q", 24, 24),
    "blocks.0.attn2.to_out.0": ("blocks.0.cross_attn.o", 24, 24),
    "blocks.1.attn2.to_k": ("blocks.1.cross_attn.k", 24, 24),
    "blocks.1.ffn.net.0.proj": ("blocks.1.ffn.0", 32, 24),
}
RANK = 4


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 0.2


def factors(ranks=(RANK,) * 4, seed=0):
    """A and B for each layer."""
    return {
        layer: (noise(rank, inputs, seed=seed + number), noise(outputs, rank, seed=seed + number + 10))
        for number, ((layer, (_, outputs, inputs)), rank) in enumerate(zip(LAYERS.items(), ranks, strict=True))
    }


def keyed(template, pairs=None, alphas=None, sides=("A", "B")):
    """The tensors under a template, in which `layer` is diffusers' name, `wan` Wan's, and `flat` Wan's with `_`."""
    tensors = {}
    for number, (layer, pair) in enumerate((pairs or factors()).items()):
        wan = LAYERS[layer][0]
        for side, tensor in zip(sides, pair, strict=True):
            key = template.format(layer=layer, wan=wan, flat=wan.replace(".", "_"), side=side)
            tensors[key] = tensor
        if alphas:
            tensors[key.partition(".lora_")[0] + ".alpha"] = torch.tensor(float(alphas[number]))
    return tensors


def comfyui(pairs=None):
    return keyed("diffusion_model.{wan}.lora_{side}.weight", pairs)


def kohya(pairs=None, alphas=(1,) * 4, prefix="lora_unet_"):
    return keyed(prefix + "{flat}.lora_{side}.weight", pairs, alphas, sides=("down", "up"))


def write(path, tensors, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {key: json.dumps(value) for key, value in metadata.items()})
    return path


def stored(folder, component="transformer"):
    """The weights of one component of a pipeline folder."""
    (file,) = (folder / component).glob("*.safetensors")
    return load_file(file)


def plus(weights, pairs, scales):
    """W + scale·B·A, with one scale for all layers or one for each."""
    scales = scales if isinstance(scales, list | tuple) else [scales] * len(pairs)
    changed = {
        f"{layer}.weight": weights[f"{layer}.weight"] + scale * up @ down
        for (layer, (down, up)), scale in zip(pairs.items(), scales, strict=True)
    }
    return weights | changed


def magnitudes():
    return {layer: 1 + noise(outputs, seed=99) for layer, (_, outputs, _) in LAYERS.items()}


def dora(weights, spelling):
    """The tensors of a DoRA at scale 1, and the weights that it stands for."""
    tensors, expected = comfyui(), plus(weights, factors(), 1)
    for layer, magnitude in magnitudes().items():
        name = f"{layer}.weight"
        divisor = (weights if spelling == "dora_scale" else expected)[name].norm(dim=1)
        expected[name] = expected[name] * (magnitude / divisor)[:, None]
        shape = (-1, 1) if spelling == "dora_scale" else (-1,)
        tensors[f"diffusion_model.{LAYERS[layer][0]}.{spelling}"] = magnitude.reshape(shape)
    return tensors, expected


def extracted(weights):
    """The tensors of a LoRA with differences, as lightx2v has, and the weights that it stands for."""
    expected = plus(weights, factors(), 0.5)
    tensors = keyed("diffusion_model.{wan}.lora_{side}.weight", alphas=(2,) * 4, sides=("down", "up"))
    for key, name in {
        "blocks.0.self_attn.q.diff_b": "blocks.0.attn1.to_q.bias",
        "blocks.0.self_attn.norm_q.diff": "blocks.0.attn1.norm_q.weight",
        "blocks.1.norm3.diff": "blocks.1.norm2.weight",
        "blocks.1.diff_m": "blocks.1.scale_shift_table",
        "head.diff_m": "scale_shift_table",
        "head.head.diff": "proj_out.weight",
        "patch_embedding.diff": "patch_embedding.weight",
    }.items():
        tensors[f"diffusion_model.{key}"] = noise(*weights[name].shape, seed=len(key))
        expected[name] = weights[name] + tensors[f"diffusion_model.{key}"]
    return tensors, expected


def lycoris(weights):
    """The tensors of a whole LoKr, a split one and a LoHa, each with an alpha, and the weights that they stand for."""
    small, large, large_a, large_b = noise(4, 3), noise(6, 8, seed=1), noise(8, 2, seed=2), noise(2, 8, seed=3)
    hada = [noise(24, 2, seed=4), noise(2, 24, seed=5), noise(24, 2, seed=6), noise(2, 24, seed=7)]
    layers = {
        "blocks_0_self_attn_q": {"lokr_w1": small, "lokr_w2": large},
        "blocks_1_ffn_0": {"lokr_w1": small, "lokr_w2_a": large_a, "lokr_w2_b": large_b},
        "blocks_1_cross_attn_k": dict(zip(("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"), hada, strict=True)),
    }
    tensors = {
        f"lycoris_{layer}.{role}": tensor.clone()
        for layer, roles in layers.items()
        for role, tensor in (roles | {"alpha": torch.tensor(6.0)}).items()
    }
    changes = {
        "blocks.0.attn1.to_q.weight": torch.einsum("ab,cd->acbd", small, large).reshape(24, 24),
        "blocks.1.ffn.net.0.proj.weight": 3 * torch.einsum("ab,cd->acbd", small, large_a @ large_b).reshape(32, 24),
        "blocks.1.attn2.to_k.weight": 3 * (hada[0] @ hada[1]) * (hada[2] @ hada[3]),
    }
    return tensors, weights | {name: weights[name] + change for name, change in changes.items()}


def for_both_experts():
    """ai-toolkit's one file for Wan 2.2. The second expert's factors have the seed 50."""
    high = keyed("diffusion_model.transformer_1.{wan}.lora_{side}.weight")
    return high | keyed("diffusion_model.transformer_2.{wan}.lora_{side}.weight", factors(seed=50))


def for_text_encoder():
    """VideoX-Fun's keys for one layer of UMT5, at scale 0.5, with the parameter that they change and the change."""
    layer, down, up = "lora_te__encoder_block_0_layer_0_SelfAttention_v", noise(2, 16), noise(16, 2, seed=1)
    tensors = {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up, f"{layer}.alpha": torch.tensor(1.0)}
    return tensors, "encoder.block.0.layer.0.SelfAttention.v.weight", 0.5 * up @ down
