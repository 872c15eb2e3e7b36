"""Captions with a vision-language model of transformers, from the Hugging Face hub or a folder.

A clip is shown as a series of images with their times. transformers' video processors need torchvision, which vidtune
does not, and more models take several images than take a video.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from vidtune.errors import UserError
from vidtune.preparation.captions import MAX_CAPTION_TOKENS, Message, Reply
from vidtune.utils import console


class LocalCaptioner:
    """The model with this hub id or in this folder. Its weights are loaded when the first caption is asked for.

    Only transformers' own classes and safetensors files are used, so a model cannot bring code to run.
    """

    threads = 1

    def __init__(self, name: str) -> None:
        self.name = name
        with self._explaining():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
                raise ValueError(f"a {config.model_type} model does not chat about images")
            self._processor = _processor_class(config).from_pretrained(name, trust_remote_code=False)
            if not self._processor.chat_template:
                raise ValueError("it has no chat template, so it cannot be given an instruction")
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            # These models would enlarge each frame, and read it as seventeen tiles.
            self._processor.image_processor.do_image_splitting = False

    def reply(self, message: Message) -> Reply:
        """Answer a message by greedy decoding, so that the same clip always gets the same caption."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message]
        text = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in message if not isinstance(part, str)]
        # The template has already added the token that begins a text.
        inputs = self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        try:
            inputs = inputs.to(self._model.device, dtype=self._model.dtype)
            output = self._model.generate(**inputs, max_new_tokens=MAX_CAPTION_TOKENS, do_sample=False)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU ran out of memory for {self.name}. Lower --caption-frames, or choose a smaller --captioner."
            ) from error
        tokens = output[0, inputs["input_ids"].shape[1] :]
        return Reply(self._processor.decode(tokens, skip_special_tokens=True), len(tokens) >= MAX_CAPTION_TOKENS)

    @cached_property
    def _model(self) -> Any:
        placement: dict[str, Any]
        if torch.cuda.is_available():
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            # A model that is too large for one GPU is spread over the others, and then over host memory.
            placement = {"dtype": torch.bfloat16 if has_bf16 else torch.float16, "device_map": "auto"}
        else:
            console.warn(f"there is no GPU, so {self.name} runs on the CPU, where a caption can take minutes.")
            placement = {"dtype": torch.float32}
        with self._explaining():
            return transformers.AutoModelForImageTextToText.from_pretrained(
                self.name, trust_remote_code=False, use_safetensors=True, **placement
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"--captioner {self.name} cannot be loaded: {reason}.\n"
                "Give the hub id or the folder of a vision-language model, or the URL of a server."
            ) from error


def _processor_class(config: Any) -> Any:
    """Return the class of a model's processor, changed so that it loads no video processor if that can be done."""
    if config.model_type == "smolvlm":
        # This treats images as SmolVLM's own processor does, which cannot work without its video processor.
        return transformers.Idefics3Processor
    stock = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if stock is None or "image_processor" not in stock.get_attributes():
        raise ValueError(f"transformers has no processor of images for a {config.model_type} model")
    # Only a last part can be left out, since a processor passes its parts to its base class by position.
    parts = stock.get_attributes()
    if parts[-1] != "video_processor" or inspect.signature(stock).parameters[parts[-1]].default is not None:
        return stock
    return type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: parts[:-1])})
