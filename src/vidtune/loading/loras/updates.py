"""The arithmetic of a LoRA and its relatives: what each adds to one parameter of a model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vidtune.loading.weight_files import WeightFile

LORA = "LoRA"
LOKR = "LoKr"
LOHA = "LoHa"
# A tensor of the parameter's own size, as tools that extract a LoRA from a fine-tuned model store for small parameters.
DIFFERENCE = "difference"

# The sets of roles that make up one update, and the method of each. Either factor of a LoKr may be split in two.
METHODS = {
    frozenset(roles.split()): method
    for roles, method in {
        "down up": LORA,
        "lokr_w1 lokr_w2": LOKR,
        "lokr_w1 lokr_w2_a lokr_w2_b": LOKR,
        "lokr_w1_a lokr_w1_b lokr_w2": LOKR,
        "lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b": LOKR,
        "hada_w1_a hada_w1_b hada_w2_a hada_w2_b": LOHA,
        "diff": DIFFERENCE,
    }.items()
}
# DoRA's magnitudes, as peft and ai-toolkit define them and as ComfyUI does.
MAGNITUDES = ("magnitude", "dora_scale")


@dataclass(frozen=True)
class Update:
    """The change that a LoRA file makes to one parameter: W + `scale`·ΔW, which a DoRA then renormalizes.

    Attributes:
        parameter: The parameter's name in the model.
        file: The file, from which the tensors are read each time that they are needed.
        keys: The file's key for each tensor, by role. The roles are a set in `METHODS`, and any of `MAGNITUDES`.
        rank: The inner dimension of the factors. It is 1, as is alpha, for an update that is added whole.
        alpha: The numerator of `scale`.
        rslora: Whether `scale` divides by the square root of the rank.
    """

    parameter: str
    file: WeightFile
    keys: Mapping[str, str]
    rank: int = 1
    alpha: float = 1.0
    rslora: bool = False

    @property
    def method(self) -> str:
        """`LORA`, `LOKR`, `LOHA` or `DIFFERENCE`."""
        return METHODS[frozenset(self.keys).difference(MAGNITUDES)]

    @property
    def scale(self) -> float:
        """The factor by which ΔW was multiplied in training."""
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @property
    def is_dora(self) -> bool:
        """Whether the update also sets the lengths of the weight's rows or columns."""
        return any(role in self.keys for role in MAGNITUDES)

    @property
    def normalizes_columns(self) -> bool:
        """Whether this is a DoRA with a magnitude for each input, [1, in], and not for each output."""
        shape = self.file.shapes[self.keys["dora_scale"]] if "dora_scale" in self.keys else ()
        return len(shape) > 1 and shape[0] == 1 and shape[1] > 1

    def tensor(self, role: str) -> Tensor:
        """Read one of the update's tensors, in fp32."""
        return self.file[self.keys[role]].float()

    def fits(self, shape: torch.Size) -> bool:
        """Return whether the update can be applied to a parameter of this shape. No tensor is read."""

        def empty(role: str) -> Tensor:
            return torch.empty(self.file.shapes[self.keys[role]], device="meta")

        if self.method == DIFFERENCE:
            return empty("diff").squeeze().shape == tuple(size for size in shape if size != 1)
        if len(shape) < 2:
            return False
        try:
            product = self._product(empty)
        except (RuntimeError, IndexError):
            return False  # The factors do not even fit each other.
        length = shape[1] if self.normalizes_columns else shape[0]
        magnitudes_fit = all(empty(role).numel() == length for role in MAGNITUDES if role in self.keys)
        return product.shape == (shape[0], math.prod(shape[1:])) and magnitudes_fit

    def apply(self, weight: Tensor, strength: float = 1.0) -> Tensor:
        """Return the updated parameter as a new fp32 tensor. As in ComfyUI, `strength` scales the whole change."""
        weight = weight.float()
        if not self.is_dora:
            return self._add_to(weight, strength)
        summed = self._add_to(weight)
        return torch.lerp(weight, summed * self._dora_factors(weight, summed), strength)

    def peft_magnitudes(self, weight: Tensor) -> Tensor:
        """Return the magnitudes, [out], with which peft's DoRA changes the pretrained `weight` as this update does."""
        summed = self._add_to(weight.float())
        return (self._dora_factors(weight.float(), summed) * _norms(summed)).flatten()

    def comfyui_magnitudes(self, weight: Tensor) -> Tensor:
        """Return the `dora_scale`, [out, 1], with which ComfyUI changes the pretrained `weight` as this update does."""
        weight = weight.float()
        return self._dora_factors(weight, self._add_to(weight)) * _norms(weight)

    def _add_to(self, weight: Tensor, strength: float = 1.0) -> Tensor:
        change = self._product(self.tensor).to(weight.device).reshape(weight.shape)
        return torch.add(weight, change, alpha=strength * self.scale)

    def _product(self, read: Callable[[str], Tensor]) -> Tensor:
        """Return the unscaled ΔW. That of a convolution has the kernel's dimensions flattened into its columns."""

        def factor(name: str) -> Tensor:
            if name in self.keys:
                return read(name).flatten(1)
            return read(f"{name}_a").flatten(1) @ read(f"{name}_b").flatten(1)

        method = self.method
        if method == LORA:
            return factor("up") @ factor("down")
        if method == LOKR:
            return torch.kron(factor("lokr_w1").contiguous(), factor("lokr_w2").contiguous())
        if method == LOHA:
            return factor("hada_w1") * factor("hada_w2")
        return read("diff")

    def _dora_factors(self, weight: Tensor, summed: Tensor) -> Tensor:
        """Return the factors by which DoRA multiplies `summed`, which is W + `scale`·ΔW. A plain LoRA's are 1."""
        if not self.is_dora:
            return summed.new_ones(())
        if "magnitude" in self.keys:
            role, norms = "magnitude", _norms(summed)
        elif self.normalizes_columns:
            role, norms = "dora_scale", _norms(summed, axis=1)
        else:
            # Unlike peft and the DoRA paper, ComfyUI divides by the norms of the weight before the update.
            role, norms = "dora_scale", _norms(weight)
        return self.tensor(role).to(weight.device).reshape(norms.shape) / norms


def _norms(weight: Tensor, axis: int = 0) -> Tensor:
    """Return the length of each slice along `axis`, in a shape that broadcasts with `weight`. None is exactly 0."""
    others = [dimension for dimension in range(weight.ndim) if dimension != axis]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True).clamp_min(1e-12)
