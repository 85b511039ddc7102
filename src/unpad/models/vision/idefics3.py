"""SmolVLM and Idefics3: square tiles and a view of the whole image, each through SigLIP."""

from collections.abc import Callable
from math import ceil, prod
from typing import TYPE_CHECKING

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.graph import Builder
from unpad.models.architecture import Tensors
from unpad.models.config import Config, divide
from unpad.models.vision import siglip
from unpad.models.vision.base import FEATURES, HIDDEN, PATCHES, Family, Layout, Settings, Vision
from unpad.models.vision.pixels import LANCZOS, Pixels
from unpad.models.vision.stored import StoredTower
from unpad.ragged import Indices

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # transformers' own limit


class Idefics3(Vision):
    placeholder = "<image>"

    def __init__(self, stored: StoredTower) -> None:
        c, processor = stored.vision(_DEFAULTS), stored.processor
        patch, merge = c.size("patch_size"), stored.whole.size("scale_factor", 2)
        super().__init__(stored, Pixels.of(processor, patch, merge, LANCZOS))
        self.image_token_id = stored.whole.size("image_token_id", 128257, least=0)
        self._table_side = siglip.side(c)
        self._tile = _longest_edge(processor, "max_image_size", c.size("image_size"), patch)
        self._side = self._tile // patch
        self._rows = divide(self._side, merge, "scale_factor and a tile's patches") ** 2
        self._split = processor.flag("do_image_splitting", True)
        self._edge = min(_longest_edge(processor, "size", 4 * self._tile, 1), _LONGEST_EDGE)
        processor.require("do_resize", True)
        if stored.image_tokens:
            across = int(max(stored.image_tokens // self._rows - 1, 1) ** 0.5)
            self._edge = min(across * self._tile, self._edge)
        tiles = prod(self._grid(*self._scaled(1, 1)))
        self.max_rows = (tiles + (tiles > 1)) * self._rows

        g, projector = Builder("tower"), Builder("connector")
        g.output(HIDDEN, siglip.build(g, c))
        x = projector.input(HIDDEN, self.merged * c.size("hidden_size"))
        projector.output(FEATURES, projector.linear("modality_projection.proj", x, stored.width))
        self._set_tower(g.graph(), projector.graph(), self._side**2, siglip.sources(stored, c))

    def layout(self, width: int, height: int) -> Layout:
        across, down = self._grid(*self._scaled(width, height))
        rows = self.placeholder * self._rows
        text, tiles = f"{_AROUND}<global-img>{rows}{_AROUND}", 1
        if across * down > 1:
            lines = (
                "".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across))
                for y in range(down)
            )
            text, tiles = "\n".join([*lines, "", text]), across * down + 1
        return Layout(text, (self._rows,) * tiles, (self._side**2,) * tiles)

    def tiles(self, image: "Image") -> list[Bytes]:
        image, size = self.pixels.resize(image, *self._scaled(*image.size)), self._tile
        across, down = self._grid(*image.size)
        image = self.pixels.resize(image, across * size, down * size)
        whole = np.asarray(self.pixels.resize(image, size, size))
        if across * down == 1:
            return [whole]
        corners = ((x * size, y * size) for y in range(down) for x in range(across))
        return [*(np.asarray(image.crop((x, y, x + size, y + size))) for x, y in corners), whole]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The longer side becomes the processor's size, and the other an even number."""
        ratio = width / height
        other = int(self._edge / ratio if width >= height else self._edge * ratio)
        other = max(other + other % 2, 1)
        return (self._edge, other) if width >= height else (other, self._edge)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Tiles across and down."""
        if not self._split:
            return 1, 1
        ratio, count = width / height, ceil(max(width, height) / self._tile)
        longer = count * self._tile
        other = max(
            ceil(int(longer / ratio if width >= height else longer * ratio) / self._tile), 1
        )
        return (count, other) if width >= height else (other, count)

    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        return {PATCHES: self.pixels.patches(tile)}

    def _ids(self, tile: Bytes) -> Indices:
        places = self.pixels.coordinates(tile)
        y, x = (it * self._table_side // self._side for it in places)
        return y * self._table_side + x


def _longest_edge(processor: Config, key: str, default: int, least: int) -> int:
    return Config(processor.section(key)).size("longest_edge", default, least=least, most=1 << 14)


def _from_gguf(m: Config, tensors: Tensors, text: Config, token: Callable[[str], int]) -> Settings:
    return Settings(
        whole={"scale_factor": m.get("projector.scale_factor"), "image_token_id": token("<image>")},
        processor={"size": {"longest_edge": m.get("preproc_image_size")}},
        names={
            r"connector\.modality_projection\.proj": "mm.model.fc",
            **siglip.gguf_names(m, tensors),
        },
    )


FAMILY = Family(
    Idefics3,
    model_types=("idefics3", "smolvlm"),
    names={r"tower\.": "model.vision_model.", r"connector\.": "model.connector."},
    projector_type="idefics3",
    gguf_types=("llama",),
    marker=_AROUND,
    from_gguf=_from_gguf,
)
