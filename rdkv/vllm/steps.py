"""Cutting one of the scheduler's steps in two, so that a span can close between its tokens."""

from dataclasses import replace

from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput


def split(step: SchedulerOutput, early: dict[str, int]) -> tuple[SchedulerOutput, SchedulerOutput]:
    """A step with the `early` tokens of some requests, and one with all the rest.

    Each of those requests keeps a token for the second step, so the first has no output.
    """
    cached = step.scheduled_cached_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    answered = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
    first = replace(
        step,
        scheduled_new_reqs=[new for new in step.scheduled_new_reqs if new.req_id in early],
        scheduled_cached_reqs=_running({name: at for name, at in computed.items() if name in early}, answered),
        num_scheduled_tokens=early,
        total_num_scheduled_tokens=sum(early.values()),
        has_structured_output_requests=False,
    )

    for new in first.scheduled_new_reqs:
        computed[new.req_id] = new.num_computed_tokens
        answered[new.req_id] = len(new.prefill_token_ids) - new.prompt_len
    counts = dict(step.num_scheduled_tokens)
    for name, count in early.items():
        computed[name] += count
        counts[name] -= count
    second = replace(
        step,
        scheduled_new_reqs=[new for new in step.scheduled_new_reqs if new.req_id not in early],
        scheduled_cached_reqs=_running(computed, answered),
        num_scheduled_tokens=counts,
        total_num_scheduled_tokens=sum(counts.values()),
        finished_req_ids=set(),
        preempted_req_ids=set(),
    )
    return first, second


def _running(computed: dict[str, int], answered: dict[str, int]) -> CachedRequestData:
    return CachedRequestData(
        req_ids=list(computed),
        new_token_ids=[],
        new_block_ids=[None] * len(computed),  # the manager never sends any
        num_computed_tokens=list(computed.values()),
        num_output_tokens=[answered[name] for name in computed],
    )
