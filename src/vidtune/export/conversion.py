"""Rewrites weights that vidtune did not train, for `vidtune convert`: as diffusers' folders, or as a file for ComfyUI.

It uses the formats of an export with nothing trained, so it too holds one tensor, or one small shard, at a time.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.formats import choose_format
from vidtune.loading.parts import Parts, Weights, cast_weights
from vidtune.loading.saving import save_model
from vidtune.loading.view import PartsView
from vidtune.models.adapter import Adapter
from vidtune.utils.files import require_space
from vidtune.utils.outputs import Output

SINGLE_FILE_SUFFIX = ".safetensors"
_REMEDY = "Free some space there, or choose another place with --out."


def write_untrained(adapter: Adapter, format: str, out: Path) -> None:
    """Write the adapter's model as it is, in the export format of that name."""
    export = choose_format(format, adapter, Selection([]))
    with writing(out) as draft:
        require_space(out, export.least_bytes(), "At the least, the model", _REMEDY)
        export.write(draft)


def write_components(adapter: Adapter, names: list[str], out: Path) -> None:
    """Write each of these components as a subfolder of the new folder `out`."""
    with writing(out) as draft:
        size = sum(map(adapter.parts.placed_bytes, names))
        require_space(out, size, f"At the least, the {' and '.join(names)}", _REMEDY)
        for name in names:
            adapter.parts.place(name, draft / name)
        adapter.finish_export(draft)


def require_vacant(out: Path) -> None:
    """Raise `UserError` unless `writing(out)` can begin, which never replaces anything."""
    if out.suffix != SINGLE_FILE_SUFFIX:
        Output(out, "--out").require_new_folder()
    elif out.exists():
        raise UserError(f"{out} already exists, and is kept. Give a new name with --out.")
    else:
        Output(out, "--out").require_writable()


@contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `out` if the block succeeds.

    If `out` is named like a safetensors file, the one such file in that folder becomes `out` instead.
    """
    output = Output(out, "--out")
    if out.suffix != SINGLE_FILE_SUFFIX:
        with output.writing_folder() as draft:
            yield draft
        return
    with output.writing_file() as file:
        draft = file.with_suffix(".contents")
        draft.mkdir()
        yield draft
        written = list(draft.rglob(f"*{SINGLE_FILE_SUFFIX}"))
        if len(written) != 1:
            raise UserError(f"The result is {len(written)} files, so {out} cannot hold it. Give a folder with --out.")
        require_vacant(out)
        written[0].rename(file)


class CastParts(PartsView):
    """The components of `base`, with the weights of the models in `names` cast to `dtype`."""

    def __init__(self, base: Parts, names: Collection[str], dtype: torch.dtype) -> None:
        super().__init__(base)
        self._names = names
        self._dtype = dtype

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open the base's weights, and cast each as it is read."""
        weights = super().weights(name, model)
        return cast_weights(model, weights, self._dtype) if name in self._names else weights

    def place(self, name: str, folder: Path) -> None:
        """Write a model that is cast from its tensors, and any other component as the base does."""
        if name in self._names:
            model = self.empty(name)
            save_model(model, self.weights(name, model), folder)
        else:
            super().place(name, folder)
