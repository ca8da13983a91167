"""A cache as one safetensors file. docs/formats.md describes it."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from rdkv.compress import Grid, Grids
from rdkv.compress.grid import half_dtype
from rdkv.errors import RdkvError
from rdkv.files import reading, replacing
from rdkv.runtime.contents import Contents
from rdkv.runtime.layer import TriZoneLayer
from rdkv.runtime.model_facts import check_shape, head_size
from rdkv.runtime.prompt import Widths
from rdkv.trizone.layout import Packed
from rdkv.trizone.mixed import MixedPack
from rdkv.trizone.rolling import Rolling
from rdkv.trizone.row import Row
from rdkv.trizone.uniform import DensePack, UniformPack
from rdkv.trizone.zones import Zones

FORMAT_VERSION = 2  # 1 lacks the blocks of new tokens
PACKS: dict[str, Any] = {kind.layout: kind for kind in (MixedPack, UniformPack, DensePack)}


def _checksum(index: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(index.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, crc)
    return str(crc)


def save(path: Path, model: dict[str, Any], contents: Contents, layers: Sequence[TriZoneLayer]) -> None:
    if None in contents.zones:
        raise RdkvError("the cache is empty; run a prompt through it before saving")
    tensors: dict[str, Tensor] = {}
    numbers: dict[Packed, int] = {}  # rows that share a pack, as beams do, still share it in the file

    def keep(tensor: Tensor) -> str:
        tensors[name := str(len(tensors))] = tensor.to("cpu", copy=True).contiguous()
        return name

    def describe_row(row: Row) -> dict[str, Any]:
        return {
            "packs": [numbers.setdefault(pack, len(numbers)) for pack in row.packs],
            "blocks": [numbers.setdefault(pack, len(numbers)) for pack in row.blocks],
            "rolling": row.rolling and vars(row.rolling),
            "tail": keep(row.tail[:, :, : row.length]),
            "widths": row.widths and list(map(keep, row.widths)),
            "state": [row.whole_prompt, row.window, row.slid],
        }

    def describe_pack(pack: Packed) -> dict[str, Any]:
        grids = list(map(vars, pack.grids)) if isinstance(pack, UniformPack) else None
        return {"layout": pack.layout, "pool": keep(pack.pool), "extents": pack.extents, "grids": grids}

    described = [
        {"seen": layer.seen, "fixed": layer.fixed, "rows": list(map(describe_row, layer.zones.rows))}
        for layer in layers
        if layer.zones
    ]
    packs = list(map(describe_pack, numbers))
    index = json.dumps({"model": model | {"weights": contents.weights}, "layers": described, "packs": packs})
    metadata = {"format": "rdkv cache", "format_version": str(FORMAT_VERSION), "index": index}
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, metadata | {"crc32": _checksum(index, tensors)})
    except (OSError, SafetensorError) as error:
        raise RdkvError(f"cannot write {path}: {error}") from None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with reading(path), safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != "rdkv cache" or metadata.get("format_version") not in ("1", "2"):
                raise RdkvError(f"{path} is not a cache that this rdkv can read (up to format {FORMAT_VERSION})")
            tensors = {name: file.get_tensor(name).clone() for name in names}  # not views of the file
    except SafetensorError as error:
        raise RdkvError(f"{path} is cut short, or is not a saved cache ({error})") from None
    if metadata.get("crc32") != _checksum(metadata.get("index", ""), tensors):
        raise RdkvError(f"{path} is damaged: its checksum does not match")
    return json.loads(metadata["index"]), tensors


def load(path: Path, config: PreTrainedConfig, contents: Contents, layers: Sequence[TriZoneLayer]) -> None:
    index, tensors = _read(path)
    check_shape(str(path), index["model"], config)
    contents.weights, half = index["model"]["weights"], half_dtype(tensors[index["layers"][0]["rows"][0]["tail"]].dtype)

    def make_pack(layout: str, pool: str, extents: list[list[int]], grids: list[dict[str, Any]] | None) -> Packed:
        kind, declared = PACKS[layout], [Grids(*(Grid(**grid) for grid in grids))] if grids else []
        pack = kind(tensors[pool], tuple(map(kind.extent_type._make, extents)), head_size(config), half, *declared)
        if sum(map(pack.words, pack.extents)) != len(pack.pool) or min(min(extent[:3]) for extent in extents) < 0:
            raise RdkvError(f"{path} is damaged: a segment's sizes do not match its bytes")
        return pack

    def make_row(row: dict[str, Any]) -> Row:
        tail, widths = tensors[row["tail"]], row["widths"] and Widths(*(tensors[name] for name in row["widths"]))
        prompt, blocks = (tuple(packs[number] for number in row.get(name, ())) for name in ("packs", "blocks"))
        (whole_prompt, window, slid), rolling = row["state"], Rolling(**row["rolling"]) if row.get("rolling") else None
        return Row(prompt, tail, tail.shape[2], whole_prompt, window, slid, widths, rolling, blocks)

    packs = [make_pack(**pack) for pack in index["packs"]]
    on_cpu = "torch" if torch.cuda.is_available() else contents.backend
    for layer, saved in zip(layers, index["layers"], strict=True):
        layer.zones = Zones(list(map(make_row, saved["rows"])), on_cpu)
        layer.seen, layer.fixed, layer.is_initialized = saved["seen"], saved["fixed"], True
