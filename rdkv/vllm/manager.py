"""The scheduler's side: each request holds as many blocks as its reservation needs. Nothing is stored in them."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import ManagerConfig

from rdkv.vllm.reservation import Reservation


@dataclass
class Claim:
    """What is known of one request."""

    prompt_length: int
    in_prompt: bool = True
    blocks: int = 0  # for the step that is being scheduled


class ReservingManager(SingleTypeKVCacheManager):
    """For each step of a request, vLLM calls `remove_skipped_blocks`, then asks for the number, and then allocates."""

    @dataclass(frozen=True)
    class Params(SingleTypeKVCacheManager.Params):
        reservation: Reservation

    uses_slot_mapping: ClassVar[bool] = False
    zeroes_new_blocks: ClassVar[bool] = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.reservation: Reservation = self.manager_config.params.reservation
        self.claims: dict[str, Claim] = {}

    @classmethod
    def prefix_cacheable(cls, config: ManagerConfig) -> bool:
        """What is kept of a prefix depends on the tokens after it."""
        return False

    @classmethod
    def find_longest_cache_hit(
        cls, block_hashes: Any, max_length: int, kv_cache_group_ids: list[int], *arguments: Any, **keywords: Any
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        return tuple([] for _ in kv_cache_group_ids), 0

    @classmethod
    def max_admission_blocks(
        cls, config: ManagerConfig, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        return math.ceil(config.params.reservation.most_tokens(max_model_len) / block_size)

    @classmethod
    def max_num_blocks_per_req(
        cls, config: ManagerConfig, block_size: int, dcp_sharded: bool, vllm_config: VllmConfig, max_len: int
    ) -> int:
        """The runner's table takes a new request's blocks, and in vLLM's warm-up one place for each token."""
        return max(cls.max_admission_blocks(config, block_size, 0, max_len), math.ceil(max_len / block_size))

    def get_num_blocks_to_reserve(self, request_id: str, num_tokens: int) -> int:
        """vLLM asks this before it tells the prompt's length. The first allocation covers the whole prefill anyway."""
        return 0

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        """Streamed input lengthens vLLM's prompt, but is among the later tokens here."""
        assert num_prompt_tokens is not None
        claim = self.claims.setdefault(request_id, Claim(num_prompt_tokens))
        claim.in_prompt = processed_computed_tokens < claim.prompt_length

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, *arguments: Any, prefill_end: int = 0, **keywords: Any
    ) -> int:
        """A preempted request comes back only once there is room for all that it had."""
        claim = self.claims[request_id]
        tokens = self.reservation.tokens(claim.prompt_length, max(num_tokens, prefill_end), claim.in_prompt)
        claim.blocks = math.ceil(tokens / self.block_size)
        return max(0, claim.blocks - len(self.req_to_blocks.get(request_id, ())))

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[KVCacheBlock]:
        """Returns none, since the workers have no use for their numbers."""
        held, wanted = self.req_to_blocks[request_id], self.claims[request_id].blocks
        if wanted > len(held):
            held.extend(self.block_pool.get_new_blocks(wanted - len(held)))
        elif wanted < len(held):
            self.block_pool.free_blocks(held[wanted:])
            del held[wanted:]
        return []

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        self.claims.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)
