"""Recognizes a control model by its denoiser's input channels, whatever pipeline its model_index.json names.

diffusers loads a folder with any pipeline class that the user calls, so nothing keeps that name right. A folder that
was made from a text-to-video model often still has that model's.
"""

from collections.abc import Collection

from vidtune.loading.parts import Parts
from vidtune.loading.pretrained import wrong_family

# For each class of denoiser: its control pipeline, and how many latents that stacks into the input channels.
_CONTROL_PIPELINES = {
    "CogVideoXTransformer3DModel": ("CogVideoXFunControlPipeline", 2),
    "EasyAnimateTransformer3DModel": ("EasyAnimateControlPipeline", 3),
}
# CogVideoX's image-to-video models also stack two latents, so only this name tells them from a control model.
_IMAGE_TO_VIDEO = "CogVideoXImageToVideoPipeline"


def true_pipeline(parts: Parts) -> str:
    """Return the name of the stock control pipeline if `parts` is a control model, and otherwise `parts.pipeline`."""
    if parts.pipeline == _IMAGE_TO_VIDEO or not {"transformer", "vae"} <= set(parts.names):
        return parts.pipeline
    _, denoiser_class = parts.index["transformer"]
    if denoiser_class not in _CONTROL_PIPELINES:
        return parts.pipeline
    pipeline, latents = _CONTROL_PIPELINES[denoiser_class]
    is_control = parts.config("transformer").in_channels == latents * parts.config("vae").latent_channels
    return pipeline if is_control else parts.pipeline


def require_pipeline(parts: Parts, accepted: Collection[str], adapter: str) -> None:
    """Raise `UserError`, with the presets that do train `parts`, unless its true pipeline is one of `accepted`."""
    pipeline = true_pipeline(parts)
    if pipeline not in accepted:
        raise wrong_family(parts, pipeline, adapter)
