"""Rewrites state dicts as the original releases and ComfyUI store them, with the extra tensors that those files have.

Each function walks the original's module tree and takes the tensors that belong there from the state dict of diffusers
or transformers. None of them uses `vidtune.loading.layouts`, which they are there to test. They work on meta tensors
too, and what they return can be passed to `safetensors.torch.save_file`.
"""

import itertools
from pathlib import Path

import torch

from vidtune.loading.weight_files import WeightFile


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def in_memory(tensors, **attributes):
    """A `WeightFile` with no file behind it."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return WeightFile(Path("weights.safetensors"), shapes, tensors.__getitem__, [], **attributes)


class _Tree:
    """Moves tensors out of a state dict, and into a new one under other names."""

    def __init__(self, state):
        self.left = dict(state)
        self.written = {}
        self._modules = {".".join(name.split(".")[:end]) for name in state for end in range(1, name.count(".") + 2)}
        self._device = next(iter(state.values())).device

    def has(self, module):
        return module in self._modules

    def count(self, modules):
        return next(number for number in itertools.count() if not self.has(f"{modules}.{number}"))

    def move(self, new, old, change=lambda tensor: tensor):
        """Move a tensor, or the tensors that a layer holds itself. Nothing happens if the model has no such layer."""
        for ending in ("", ".weight", ".bias", ".gamma"):
            if old + ending in self.left:
                self.written[new + ending] = change(self.left.pop(old + ending))

    def move_all(self, new, old, layers):
        """`layers` maps the original's names under `new` to the state dict's under `old`, or lists shared names."""
        for new_layer, old_layer in layers.items() if isinstance(layers, dict) else zip(layers, layers, strict=True):
            self.move(f"{new}.{new_layer}", f"{old}.{old_layer}")

    def fuse(self, new, layers):
        """Join the rows of several layers. `new` lacks only "weight" or "bias"."""
        for kind in ("weight", "bias"):
            self.written[new + kind] = torch.cat([self.left.pop(f"{layer}.{kind}") for layer in layers])

    def add(self, name, *shape):
        """Add a tensor that the file has and the model does not."""
        self.written[name] = torch.ones(shape, device=self._device)

    def done(self):
        assert not self.left, f"The original has no place for {list(self.left)[:5]}."
        return {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in self.written.items()}


# Wan


def wan_denoiser(state):
    """`WanModel`, with bare keys."""
    tree = _Tree(state)
    tree.move("patch_embedding", "patch_embedding")
    tree.move_all("text_embedding", "condition_embedder.text_embedder", {0: "linear_1", 2: "linear_2"})
    tree.move_all("time_embedding", "condition_embedder.time_embedder", {0: "linear_1", 2: "linear_2"})
    tree.move("time_projection.1", "condition_embedder.time_proj")
    image_layers = {0: "norm1", 1: "ff.net.0.proj", 3: "ff.net.2", 4: "norm2"}
    tree.move_all("img_emb.proj", "condition_embedder.image_embedder", image_layers)
    attention = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
    image_attention = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
    others = {"norm3": "norm2", "ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "modulation": "scale_shift_table"}
    tree.move("img_emb.emb_pos", "condition_embedder.image_embedder.pos_embed")
    tree.move("vace_patch_embedding", "vace_patch_embedding")
    others |= {"before_proj": "proj_in", "after_proj": "proj_out"}
    for block in (f"{stack}.{number}" for stack in ("blocks", "vace_blocks") for number in range(tree.count(stack))):
        tree.move_all(f"{block}.self_attn", f"{block}.attn1", attention)
        tree.move_all(f"{block}.cross_attn", f"{block}.attn2", attention | image_attention)
        tree.move_all(block, block, others)
    tree.move("head.head", "proj_out")
    tree.move("head.modulation", "scale_shift_table")
    return tree.done()


def wan_vae(state):
    """`Wan2.1_VAE.pth` or `Wan2.2_VAE.pth`, whichever the state dict is. ComfyUI's files have the same keys."""
    tree = _Tree(state)
    residual = {"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"}
    residual["shortcut"] = "conv_shortcut"
    attention = {name: name for name in ("norm", "to_qkv", "proj")}
    any_layer = residual | attention | {"resample.1": "resample.1", "time_conv": "time_conv"}

    def layers_in(block, resampler):
        resnets = [f"{block}.resnets.{number}" for number in range(tree.count(f"{block}.resnets"))]
        return [layer for layer in (*resnets, f"{block}.{resampler}") if tree.has(layer)]

    def sequential(new, layers):
        for number, layer in enumerate(layers):
            tree.move_all(f"{new}.{number}", layer, any_layer)

    down = [f"encoder.down_blocks.{number}" for number in range(tree.count("encoder.down_blocks"))]
    up = [f"decoder.up_blocks.{number}" for number in range(tree.count("decoder.up_blocks"))]
    if tree.has("encoder.down_blocks.0.resnets"):
        for number, block in enumerate(down):
            sequential(f"encoder.downsamples.{number}.downsamples", layers_in(block, "downsampler"))
        for number, block in enumerate(up):
            sequential(f"decoder.upsamples.{number}.upsamples", layers_in(block, "upsampler"))
    else:
        sequential("encoder.downsamples", down)
        sequential("decoder.upsamples", [layer for block in up for layer in layers_in(block, "upsamplers.0")])
    for half in ("encoder", "decoder"):
        tree.move_all(half, half, {"conv1": "conv_in", "head.0": "norm_out", "head.2": "conv_out"})
        middle = ("resnets.0", "attentions.0", "resnets.1")
        sequential(f"{half}.middle", [f"{half}.mid_block.{layer}" for layer in middle])
    tree.move("conv1", "quant_conv")
    tree.move("conv2", "post_quant_conv")
    return tree.done()


# Text encoders


def _t5(state, embedding, blocks, final_norm, attention, feed_forward):
    tree = _Tree(state)
    tree.move(embedding, "shared")
    tree.left.pop("encoder.embed_tokens.weight", None)
    for number in range(tree.count("encoder.block")):
        tree.move_all(f"{blocks}.{number}", f"encoder.block.{number}.layer.0", attention)
        tree.move_all(f"{blocks}.{number}", f"encoder.block.{number}.layer.1", feed_forward)
    tree.move(final_norm, "encoder.final_layer_norm")
    return tree.done()


def wan_umt5(state):
    """`models_t5_umt5-xxl-enc-bf16.pth`."""
    attention = {f"attn.{letter}": f"SelfAttention.{letter}" for letter in "qkvo"}
    attention |= {"norm1": "layer_norm", "pos_embedding.embedding": "SelfAttention.relative_attention_bias"}
    feed_forward = {"norm2": "layer_norm", "ffn.gate.0": "DenseReluDense.wi_0"}
    feed_forward |= {"ffn.fc1": "DenseReluDense.wi_1", "ffn.fc2": "DenseReluDense.wo"}
    return _t5(state, "token_embedding", "blocks", "norm", attention, feed_forward)


def gguf_t5(state):
    """T5 or UMT5 under llama.cpp's names."""
    attention = {f"attn_{letter}": f"SelfAttention.{letter}" for letter in "qkvo"}
    attention |= {"attn_norm": "layer_norm", "attn_rel_b": "SelfAttention.relative_attention_bias"}
    feed_forward = {"ffn_norm": "layer_norm", "ffn_gate": "DenseReluDense.wi_0"}
    feed_forward |= {"ffn_up": "DenseReluDense.wi_1", "ffn_down": "DenseReluDense.wo"}
    return _t5(state, "token_embd", "enc.blk", "enc.output_norm", attention, feed_forward)


def comfy_umt5(state):
    """`umt5_xxl_fp16.safetensors`: transformers' names, the embedding only once, and the tokenizer as bytes."""
    tensors = {name: tensor.clone() for name, tensor in state.items() if name != "encoder.embed_tokens.weight"}
    return tensors | {"spiece_model": torch.tensor(list(b"a SentencePiece model"), dtype=torch.uint8)}


def released_qwen(state):
    """Qwen2-VL as it was released, with the vision tower beside the language model."""
    language, vision = "model.language_model.", "model.visual."
    tensors = {"lm_head.weight": state["lm_head.weight"].clone()}
    for new, old in (("model.", language), ("visual.", vision)):
        tensors |= {new + name[len(old) :]: tensor.clone() for name, tensor in state.items() if name.startswith(old)}
    return tensors


# Image encoders


def _clip_tree(state):
    tree = _Tree({name.removeprefix("vision_model."): tensor for name, tensor in state.items()})
    return tree, [f"encoder.layers.{number}" for number in range(tree.count("encoder.layers"))]


def wan_clip(state):
    """`models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth`, with a little of its text tower."""
    tree, layers = _clip_tree(state)
    tree.move("visual.cls_embedding", "embeddings.class_embedding", lambda token: token[None, None])
    tree.move("visual.pos_embedding", "embeddings.position_embedding.weight", lambda table: table[None])
    tree.move("visual.patch_embedding", "embeddings.patch_embedding")
    tree.move("visual.pre_norm", "pre_layrnorm")
    others = {"norm1": "layer_norm1", "attn.proj": "self_attn.out_proj", "norm2": "layer_norm2"}
    others |= {"mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
    for number, layer in enumerate(layers):
        block = f"visual.transformer.{number}"
        tree.fuse(f"{block}.attn.to_qkv.", [f"{layer}.self_attn.{letter}_proj" for letter in "qkv"])
        tree.move_all(block, layer, others)
    tree.move("visual.post_norm", "post_layernorm")
    tree.move("visual.head", "visual_projection.weight", lambda weight: weight.T)
    tree.add("textual.token_embedding.weight", 8, 4)
    tree.add("textual.blocks.0.norm1.weight", 4)
    tree.add("log_scale")
    return tree.done()


def open_clip(state):
    """An OpenCLIP model whose text transformer has been deleted, as SVD's conditioner holds it."""
    tree, layers = _clip_tree(state)
    tree.move("visual.class_embedding", "embeddings.class_embedding")
    tree.move("visual.positional_embedding", "embeddings.position_embedding.weight")
    tree.move("visual.conv1", "embeddings.patch_embedding")
    tree.move("visual.ln_pre", "pre_layrnorm")
    others = {"ln_1": "layer_norm1", "attn.out_proj": "self_attn.out_proj", "ln_2": "layer_norm2"}
    others |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for number, layer in enumerate(layers):
        block = f"visual.transformer.resblocks.{number}"
        tree.fuse(f"{block}.attn.in_proj_", [f"{layer}.self_attn.{letter}_proj" for letter in "qkv"])
        tree.move_all(block, layer, others)
    tree.move("visual.ln_post", "post_layernorm")
    tree.move("visual.proj", "visual_projection.weight", lambda weight: weight.T)
    tree.add("positional_embedding", 77, 4)
    tree.add("token_embedding.weight", 8, 4)
    tree.add("text_projection", 4, 4)
    tree.add("logit_scale")
    return tree.done()


def comfy_clip(state):
    """`clip_vision_h.safetensors`: transformers' names, with the `position_ids` that it used to save."""
    positions = len(state["vision_model.embeddings.position_embedding.weight"])
    tensors = {name: tensor.clone() for name, tensor in state.items()}
    return tensors | {"vision_model.embeddings.position_ids": torch.arange(positions)[None]}


# SVD

# The layers of `ResBlock` in Stability's code.
_RES_BLOCK = {"in_layers.0": "norm1", "in_layers.2": "conv1", "emb_layers.1": "time_emb_proj"}
_RES_BLOCK |= {"out_layers.0": "norm2", "out_layers.3": "conv2", "skip_connection": "conv_shortcut"}
# The layers of `ResnetBlock`, in its autoencoders and in CogVideoX's.
_RESNET_BLOCK = {"norm1": "norm1", "conv1": "conv1", "norm2": "norm2", "conv2": "conv2"}
_RESNET_BLOCK["nin_shortcut"] = "conv_shortcut"


def svd_unet(state):
    """`VideoUNet`, with bare keys."""
    tree = _Tree(state)
    transformer_block = ["norm_in", "norm1", "norm2", "norm3"]
    transformer_block += [f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")]
    transformer_block += [f"{ff}.net.{layer}" for ff in ("ff", "ff_in") for layer in ("0.proj", "2")]

    def write_stage(new, layers):
        for number, old in enumerate(layer for layer in layers if tree.has(layer)):
            here = f"{new}.{number}"
            if ".resnets." in old:
                tree.move_all(here, f"{old}.spatial_res_block", _RES_BLOCK)
                tree.move_all(f"{here}.time_stack", f"{old}.temporal_res_block", _RES_BLOCK)
                tree.move_all(here, old, ["time_mixer.mix_factor"])
            elif ".attentions." in old:
                tree.move_all(here, old, ["norm", "proj_in", "proj_out", "time_mixer.mix_factor"])
                tree.move_all(f"{here}.time_pos_embed", f"{old}.time_pos_embed", {0: "linear_1", 2: "linear_2"})
                for depth in range(tree.count(f"{old}.transformer_blocks")):
                    spatial, temporal = f"transformer_blocks.{depth}", f"temporal_transformer_blocks.{depth}"
                    tree.move_all(f"{here}.{spatial}", f"{old}.{spatial}", transformer_block)
                    tree.move_all(f"{here}.time_stack.{depth}", f"{old}.{temporal}", transformer_block)
            elif ".downsamplers." in old:
                tree.move(f"{here}.op", f"{old}.conv")
            elif ".upsamplers." in old:
                tree.move(f"{here}.conv", f"{old}.conv")
            else:
                tree.move(here, old)

    def stages_in(block):
        return [[f"{block}.resnets.{n}", f"{block}.attentions.{n}"] for n in range(tree.count(f"{block}.resnets"))]

    inputs, outputs = [["conv_in"]], []
    for level in range(tree.count("down_blocks")):
        inputs += stages_in(f"down_blocks.{level}")
        if tree.has(f"down_blocks.{level}.downsamplers"):
            inputs.append([f"down_blocks.{level}.downsamplers.0"])
        outputs += stages_in(f"up_blocks.{level}")
        outputs[-1].append(f"up_blocks.{level}.upsamplers.0")
    for name, stages in (("input_blocks", inputs), ("output_blocks", outputs)):
        for number, layers in enumerate(stages):
            write_stage(f"{name}.{number}", layers)
    write_stage("middle_block", ["mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"])
    tree.move_all("time_embed", "time_embedding", {0: "linear_1", 2: "linear_2"})
    tree.move_all("label_emb.0", "add_embedding", {0: "linear_1", 2: "linear_2"})
    tree.move("out.0", "conv_norm_out")
    tree.move("out.2", "conv_out")
    return tree.done()


def _autoencoder_layers(tree):
    """Yield the original's name and diffusers' for each residual layer and each resampler of an autoencoder."""
    levels = range(tree.count("encoder.down_blocks"))
    # The decoder is built from its last level to its first, and each level is inserted at the front of `up`.
    for half, way, order in (("encoder", "down", levels), ("decoder", "up", reversed(levels))):
        for number, level in enumerate(order):
            new, old = f"{half}.{way}.{level}", f"{half}.{way}_blocks.{number}"
            yield from ((f"{new}.block.{n}", f"{old}.resnets.{n}") for n in range(tree.count(f"{old}.resnets")))
            yield f"{new}.{way}sample", f"{old}.{way}samplers.0"
        yield f"{half}.mid.block_1", f"{half}.mid_block.resnets.0"
        yield f"{half}.mid.block_2", f"{half}.mid_block.resnets.1"


def _svd_autoencoder(state):
    tree = _Tree(state)
    for new, old in _autoencoder_layers(tree):
        tree.move_all(new, old, _RESNET_BLOCK | {"conv": "conv", "mix_factor": "time_mixer.mix_factor"})
        tree.move_all(new, f"{old}.spatial_res_block", _RESNET_BLOCK)
        tree.move_all(f"{new}.time_stack", f"{old}.temporal_res_block", _RES_BLOCK)
    for half in ("encoder", "decoder"):
        tree.move_all(half, half, {"conv_in": "conv_in", "norm_out": "conv_norm_out", "conv_out": "conv_out"})
        new, old = f"{half}.mid.attn_1", f"{half}.mid_block.attentions.0"
        tree.move(f"{new}.norm", f"{old}.group_norm")
        for conv, linear in {"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}.items():
            tree.move(f"{new}.{conv}.weight", f"{old}.{linear}.weight", lambda weight: weight[:, :, None, None])
            tree.move(f"{new}.{conv}.bias", f"{old}.{linear}.bias")
    tree.move("decoder.conv_out.time_mix_conv", "decoder.time_conv_out")
    tree.move("quant_conv", "quant_conv")
    return tree.done()


def svd_first_stage(state):
    """`first_stage_model`, with bare keys. It has no `quant_conv`, so that layer is folded into the one before it."""
    tensors = _svd_autoencoder(state)
    matrix, bias = tensors.pop("quant_conv.weight").flatten(1), tensors.pop("quant_conv.bias")
    kernel = tensors["encoder.conv_out.weight"]
    tensors["encoder.conv_out.weight"] = (matrix @ kernel.flatten(1)).view(kernel.shape)
    tensors["encoder.conv_out.bias"] = matrix @ tensors["encoder.conv_out.bias"] + bias
    return tensors


def svd_single_file(unet, vae, image_encoder):
    """`svd.safetensors`, from three state dicts. The conditioner has a whole image autoencoder of its own."""
    temporal = ("time_stack", "mix_factor", "time_mix_conv")
    conditioner = {name: t for name, t in _svd_autoencoder(vae).items() if not any(word in name for word in temporal)}
    latent_channels = len(conditioner["quant_conv.bias"]) // 2
    conditioner["post_quant_conv.weight"] = torch.ones(latent_channels, latent_channels, 1, 1)
    conditioner["post_quant_conv.bias"] = torch.ones(latent_channels)
    return (
        prefixed("model.diffusion_model.", svd_unet(unet))
        | prefixed("first_stage_model.", svd_first_stage(vae))
        | prefixed("conditioner.embedders.0.open_clip.model.", open_clip(image_encoder))
        | prefixed("conditioner.embedders.3.encoder.", conditioner)
    )


# CogVideoX


def sat_denoiser(state, rotary=True):
    """What `mp_rank_00_model_states.pt` has under `module`, with its prefix. `rotary` is false for 2B."""
    tree = _Tree(state)
    width = len(state["norm_final.weight"])
    tree.move_all("time_embed", "time_embedding", {0: "linear_1", 2: "linear_2"})
    tree.move_all("ofs_embed", "ofs_embedding", {0: "linear_1", 2: "linear_2"})
    tree.move_all("mixins.patch_embed", "patch_embed", ["proj", "text_proj"])
    if rotary:
        tree.move("mixins.pos_embed.pos_embedding", "patch_embed.pos_embedding")
        tree.add("mixins.pos_embed.freqs_sin", 12, 16)
        tree.add("mixins.pos_embed.freqs_cos", 12, 16)
        tree.add("transformer.position_embeddings.weight", 64, width)
    else:
        tree.add("mixins.pos_embed.pos_embedding", 1, 238, width)
    layers = {"input_layernorm": "norm1.norm", "post_attention_layernorm": "norm2.norm"}
    layers |= {"attention.dense": "attn1.to_out.0"}
    layers |= {"mlp.dense_h_to_4h": "ff.net.0.proj", "mlp.dense_4h_to_h": "ff.net.2"}
    for number in range(tree.count("transformer_blocks")):
        new, old = f"transformer.layers.{number}", f"transformer_blocks.{number}"
        tree.move_all(new, old, layers)
        tree.fuse(f"{new}.attention.query_key_value.", [f"{old}.attn1.to_{letter}" for letter in "qkv"])
        tree.move(f"mixins.adaln_layer.query_layernorm_list.{number}", f"{old}.attn1.norm_q")
        tree.move(f"mixins.adaln_layer.key_layernorm_list.{number}", f"{old}.attn1.norm_k")
        for kind in ("weight", "bias"):
            video_attention, text_attention = tree.left.pop(f"{old}.norm1.linear.{kind}").chunk(2)
            video_mlp, text_mlp = tree.left.pop(f"{old}.norm2.linear.{kind}").chunk(2)
            fused = torch.cat([video_attention, video_mlp, text_attention, text_mlp])
            tree.written[f"mixins.adaln_layer.adaLN_modulations.{number}.1.{kind}"] = fused
    tree.move("transformer.final_layernorm", "norm_final")
    tree.move_all("mixins.final_layer", "norm_out", {"norm_final": "norm", "adaLN_modulation.1": "linear"})
    tree.move("mixins.final_layer.linear", "proj_out")
    return prefixed("model.diffusion_model.", tree.done())


def sat_vae(state):
    """What `3d-vae.pt` has under `state_dict`, with a little of the networks of its training loss."""
    tree = _Tree(state)

    def move_with_parts(new, old):
        # A causal convolution wraps a plain one, and the decoder's norms are conditioned on the latents.
        tree.move(new, old)
        tree.move_all(new, old, ["conv", "norm_layer", "conv_y.conv", "conv_b.conv"])

    for new, old in _autoencoder_layers(tree):
        tree.move_all(new, old, ["conv"])
        for new_layer, old_layer in _RESNET_BLOCK.items():
            move_with_parts(f"{new}.{new_layer}", f"{old}.{old_layer}")
    for half, layer in itertools.product(("encoder", "decoder"), ("conv_in", "norm_out", "conv_out")):
        move_with_parts(f"{half}.{layer}", f"{half}.{layer}")
    tree.add("loss.logvar")
    tree.add("loss.perceptual_loss.net.slice1.0.weight", 4, 3, 3, 3)
    return tree.done()


# EasyAnimate


def easyanimate_denoiser(state):
    """V5.1's transformer in the repositories whose names do not end in -diffusers. Its VAE needs no renaming."""
    tree = _Tree(state)
    text = {"to_q": "add_q_proj", "to_k": "add_k_proj", "to_v": "add_v_proj", "to_out.0": "to_add_out"}
    text |= {"norm_q": "norm_added_q", "norm_k": "norm_added_k"}
    for number in range(tree.count("transformer_blocks")):
        tree.move_all(f"transformer_blocks.{number}.attn2", f"transformer_blocks.{number}.attn1", text)
    for name in list(tree.left):
        tree.move(name, name)
    return tree.done()
