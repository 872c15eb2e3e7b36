"""Writes a state dict as the fp8, int8 and GGUF files that ComfyUI's users have.

Each writer returns the weights that the file stands for, in fp32, which differ from the given ones by rounding. A model
that is loaded from the file must predict as one with those weights does.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

_FORMATS = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8_tensorwise"}


def write_fp8(state, path, style="plain", prefix="", dtype=torch.float8_e4m3fn, per_row=False):
    """Quantize the matrices named `*.weight`, and store the other tensors as they are.

    `style` is "plain", "scale_weight" (ComfyUI's older spelling), or its newer one with each layer described by a
    tensor ("comfy_quant") or in the header ("metadata"). The newer styles also take `dtype=torch.int8`.
    """
    stored, meant, layers = {}, {}, {}
    for name, tensor in state.items():
        key = prefix + name
        if tensor.ndim != 2 or not name.endswith(".weight"):
            stored[key], meant[name] = tensor.contiguous().clone(), tensor
            continue
        if style == "plain":
            stored[key] = tensor.to(dtype).contiguous()
            meant[name] = stored[key].float()
            continue
        largest = tensor.float().abs().amax(1, keepdim=True) if per_row else tensor.float().abs().max()
        scale = largest.clamp(min=1e-6) / (127 if dtype == torch.int8 else torch.finfo(dtype).max)
        stored[key] = ((tensor / scale).round() if dtype == torch.int8 else tensor / scale).to(dtype).contiguous()
        meant[name] = stored[key].float() * scale
        layer = key.removesuffix(".weight")
        if style == "scale_weight":
            stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(3.0)}
        else:
            stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(3.0)}
            layers[layer] = {"format": _FORMATS[dtype]}
    if style == "scale_weight":
        stored[prefix + "scaled_fp8"] = torch.zeros(2, dtype=dtype)
    if style == "comfy_quant":
        stored |= {f"{layer}.comfy_quant": json_tensor(description) for layer, description in layers.items()}
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    save_file(stored, path, header if style == "metadata" else None)
    return meant


def json_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def write_gguf(state, path, prefix="", architecture="wan"):
    """Write the matrices whose size divides by 32 in Q8_0, and the other tensors in their own dtype.

    As in ComfyUI-GGUF, a matrix whose rows are no multiple of 32 is reshaped, and its real shape goes into the header.
    """
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    meant = dict(state)
    for name, tensor in state.items():
        key = prefix + name
        if tensor.ndim == 2 and tensor.numel() % 32 == 0:
            # A block of Q8_0 is an fp16 scale, and then 32 values in int8.
            blocks = tensor.float().reshape(-1, 32)
            scales = (blocks.abs().amax(1, keepdim=True).clamp(min=1e-2) / 127).half()
            values = (blocks / scales).round().clamp(-127, 127).to(torch.int8)
            meant[name] = (values.float() * scales.float()).reshape(tensor.shape)
            packed = torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], dim=1)
            if tensor.shape[1] % 32:
                writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
            else:
                packed = packed.reshape(len(tensor), -1)
            writer.add_tensor(key, packed.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        elif tensor.dtype == torch.bfloat16:
            packed = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(key, packed, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(key, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant
