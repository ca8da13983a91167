"""The rows of a pass, without their padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from rdkv.cache.layers import Layer
from rdkv.cache.sequence import Sequence
from rdkv.trizone.attention import attend_span
from rdkv.trizone.sight import Reach, Scoring


class Sight(NamedTuple):
    """Where a pass differs from plain causal attention over all of its tokens."""

    real: list[Tensor] | None = None  # for each row of the model's batch, the columns that are not padding
    ahead: Tensor | None = None  # [B, T]: how many tokens after itself each one sees, as within an image


class Arrived(NamedTuple):
    """One row's new tokens in one layer, each [T, heads, D]."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def arrived_in(queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, row: int) -> Arrived:
    if sight.real is None:
        return Arrived(queries[row], keys[row], values[row])
    real = sight.real[row].to(keys.device)
    return Arrived(queries[row, real], keys[row, real], values[row, real])


def ahead_in(sight: Sight, row: int) -> Tensor | None:
    if sight.ahead is None:
        return None
    return sight.ahead[row] if sight.real is None else sight.ahead[row, sight.real[row]]


def padded_output(outputs: list[Tensor], queries: Tensor, sight: Sight) -> Tensor:
    """Each row's output [T, H * G, D], in the columns of its real tokens."""
    if sight.real is None:
        return outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)
    padded = torch.zeros_like(queries)
    for row, output in enumerate(outputs):
        padded[row, sight.real[row].to(queries.device)] = output
    return padded


def attend_alone(
    queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, sight: Sight, layer: Layer, backend: str
) -> Tensor:
    """Exact attention within a pass, for sequences that have no earlier tokens."""
    if sight.real is None and sight.ahead is None:
        return attend_span(queries, keys, values, scoring, Reach(layer.window), backend)
    outputs = []
    for row in range(len(keys)):
        new = arrived_in(queries, keys, values, sight, row)
        reach = Reach(layer.window, ahead=ahead_in(sight, row))
        if len(new.keys):
            outputs.append(attend_span(new.queries[None], new.keys[None], new.values[None], scoring, reach, backend)[0])
        else:
            outputs.append(new.queries)
    return padded_output(outputs, queries, sight)


def store_and_attend(
    sequence: Sequence, layer: Layer, new: Arrived, scoring: Scoring, backend: str, packs: list, ahead: Tensor | None
) -> Tensor:
    """The output [T, H * G, D] for one sequence's new tokens, over them, its exact ones and `packs`."""
    store, due = sequence.stores[layer.number], sequence.due if layer.budgeted else None
    store.reserve(sequence.length, sequence.arriving, due)
    store.write(sequence.length, *new, due)
    exact_keys, exact_values = store.exact(sequence.new_length).transpose(1, 2)[:, None]
    reach = store.reach()._replace(ahead=ahead)
    return attend_span(new.queries[None], exact_keys, exact_values, scoring, reach, backend, packs)[0]
