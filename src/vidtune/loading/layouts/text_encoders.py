"""The names under which T5, UMT5 and Qwen2-VL are stored, besides those of their state dicts.

ComfyUI's safetensors files of T5 and UMT5 need no table, because they have transformers' names.
"""

from vidtune.loading.layouts.base import Layout, Source, rename

_WAN_NAMES = {
    r"^(shared|encoder\.embed_tokens)\.": "token_embedding.",
    r"^encoder\.final_layer_norm\.": "norm.",
    r"^encoder\.block\.": "blocks.",
    r"\.layer\.0\.layer_norm\.": ".norm1.",
    r"\.layer\.0\.SelfAttention\.relative_attention_bias\.": ".pos_embedding.embedding.",
    r"\.layer\.0\.SelfAttention\.": ".attn.",
    r"\.layer\.1\.layer_norm\.": ".norm2.",
    r"\.layer\.1\.DenseReluDense\.wi_0\.": ".ffn.gate.0.",
    r"\.layer\.1\.DenseReluDense\.wi_1\.": ".ffn.fc1.",
    r"\.layer\.1\.DenseReluDense\.wo\.": ".ffn.fc2.",
}
_LLAMA_CPP_NAMES = {
    r"^(shared|encoder\.embed_tokens)\.": "token_embd.",
    r"^encoder\.final_layer_norm\.": "enc.output_norm.",
    r"^encoder\.block\.": "enc.blk.",
    r"\.layer\.0\.layer_norm\.": ".attn_norm.",
    r"\.layer\.0\.SelfAttention\.relative_attention_bias\.": ".attn_rel_b.",
    r"\.layer\.0\.SelfAttention\.": ".attn_",
    r"\.layer\.1\.layer_norm\.": ".ffn_norm.",
    r"\.layer\.1\.DenseReluDense\.wi_0\.": ".ffn_gate.",
    r"\.layer\.1\.DenseReluDense\.wi_1\.": ".ffn_up.",
    r"\.layer\.1\.DenseReluDense\.wo\.": ".ffn_down.",
}
# transformers has moved these modules since the model was released. It still saves them under the old names.
_RELEASED_QWEN_NAMES = {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."}

WAN_UMT5 = Layout("Wan's original layout", lambda model, name: Source(rename(name, _WAN_NAMES)))
LLAMA_CPP_T5 = Layout(
    "llama.cpp's layout",
    lambda model, name: Source(rename(name, _LLAMA_CPP_NAMES)),
    # A file of the whole T5 also has the decoder and its output layer.
    is_unneeded=lambda model, key: key.startswith(("dec.", "output.")),
)
RELEASED_QWEN = Layout("Qwen2-VL's released layout", lambda model, name: Source(rename(name, _RELEASED_QWEN_NAMES)))
