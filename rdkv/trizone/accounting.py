"""What the packed layouts cost."""

import math

import torch
from torch import Tensor

from rdkv.compress import Grids
from rdkv.devices import constant
from rdkv.trizone.layout import ALIGN, GROUP, TABLE_FIELDS, Count, aligned, groups
from rdkv.trizone.mixed import count_tokens
from rdkv.trizone.uniform import uniform_shapes


class Stored:
    """The accounting that counts every bit of the layout: codes, scales, maps, the table and padding."""

    def segment(self, grids: Grids, width: int, tokens: int, dim: int) -> int:
        words = (
            2 * tokens * dim if width == 16 else sum(map(math.prod, uniform_shapes(grids, tokens, width, width, dim)))
        )
        return 64 * TABLE_FIELDS + 16 * words

    def exact_tail(self, tokens: int) -> int:
        return tokens

    def reserve(self, widths: tuple[int, ...], dim: int) -> int:
        planes = max((width // 2 for width in widths if width < 16), default=0)
        worst_padding = (GROUP - 1) * self.value_rate(2 * planes, dim)
        return self._fixed(dim) + worst_padding

    def value_rate(self, width: int, dim: int) -> int:
        return width * dim + (32 if 0 < width < 16 else 0)

    def key_cost(self, width_sum: int, tokens: int) -> int:
        return aligned(width_sum // 2) * self._key_row(tokens)

    def key_allowance(self, token_widths: Tensor, dim: int, head_bits: Tensor | int) -> Tensor:
        counts = count_tokens(token_widths)
        # Words for a group of each plane, the first with its scales; zone B is all tokens less those of plane 0.
        prices = constant(((0, dim + 2 * GROUP, dim, dim, dim), (dim, -dim, 0, 0, 0)), counts.device, torch.long)
        tokens, value_words = counts[:, 0], torch.addcmul(groups(counts) * prices[0], counts, prices[1]).sum(-1)
        rows = (head_bits - self._fixed(dim) - 16 * value_words) // self._key_row(tokens)
        return rows // ALIGN * (ALIGN * 2)

    def _fixed(self, dim: int) -> int:
        return 64 * TABLE_FIELDS + 16 * dim

    def _key_row(self, tokens: Count) -> Count:
        return 16 * (groups(tokens) + 2)  # its words, its step and its channel
