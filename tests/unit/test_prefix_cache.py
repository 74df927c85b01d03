"""The torch engine's bookkeeping, without a model."""

import numpy as np
from hypothesis import given, strategies as st

from agl_ray.training.sampler.cache_attention import plan_attention_groups
from agl_ray.training.sampler.shared_batch import Cached, PrefixCache

SIZE = 24
arrivals = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=8), st.integers(0, 3))


@given(st.lists(arrivals | st.integers(0, 9), min_size=10, max_size=60))
def test_a_slot_always_holds_its_own_prefix_and_none_leaks(events):
    cache, running, memory = PrefixCache(SIZE), [], {}
    for event in events:
        if isinstance(event, int):
            if running:
                cache.finish(running.pop(event % len(running)))
            continue
        ids, spare = np.array(event[0], np.int32), event[1]
        if not (claimed := cache.claim(ids, len(ids) + spare, running)):
            assert len({slot for each in running for slot in each.slots}) + len(ids) + spare > SIZE
            continue
        slots, filled = claimed
        assert len(set(slots)) == len(ids) + spare
        memory |= {slots[at]: tuple(ids[: at + 1]) if at < len(ids) else None for at in range(filled, len(slots))}
        running.append(Cached(ids, slots))
        for each in running:
            assert all(memory[each.slots[at]] == tuple(each.ids[: at + 1]) for at in range(len(each.ids)))
    for each in running:
        cache.finish(each)
    assert cache.claim(np.array([2], np.int32), SIZE, [])


def test_the_longest_unused_is_forgotten_first():
    cache, prompts = PrefixCache(12), [np.full(4, token, np.int32) for token in range(4)]

    def found(ids):
        slots, filled = cache.claim(ids, len(ids), [])
        cache.finish(Cached(ids, slots))
        return filled

    assert [found(prompts[n]) for n in (0, 1, 2, 0, 3, 0, 2, 1)] == [0, 0, 0, 4, 0, 4, 4, 0]


def test_a_request_that_must_wait_evicts_nothing():
    cache, (old, running, waiting) = PrefixCache(12), (np.full(4, token, np.int32) for token in range(3))
    cache.finish(Cached(old, cache.claim(old, 4, [])[0]))
    others = [Cached(running, cache.claim(running, 6, [])[0])]
    assert cache.claim(waiting, 7, others) is None
    assert cache.claim(old, 4, others)[1] == 4


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300), st.booleans()), min_size=1, max_size=12))
def test_every_token_is_in_one_cohort_and_finds_its_own_history_there(rows):
    trunks = [np.arange(0), np.arange(700), np.arange(1000, 2500)]
    sequences = [np.append(trunks[trunk], 10_000 * n + np.arange(own)) for n, (trunk, own, _) in enumerate(rows, 1)]
    starts = [len(slots) - (1 if decodes else own) for slots, (_, own, decodes) in zip(sequences, rows, strict=True)]
    histories = [s[: at + 1] for s, start in zip(sequences, starts, strict=True) for at in range(start, len(s))]
    seen = []
    for cohort in plan_attention_groups(sequences, starts):
        for places, own in zip(cohort.tokens, cohort.own, strict=True):
            keys = np.append(cohort.shared, own)
            assert all(np.array_equal(keys[: len(histories[place])], histories[place]) for place in places)
            seen += places.tolist()
    assert sorted(seen) == list(range(len(histories)))


def test_a_group_reads_its_prompt_once():
    members = [np.append(np.arange(600) + 1000 * group, 5000 + 10 * n + group) for n in range(8) for group in range(2)]
    cohorts = plan_attention_groups(members, [600] * 16)
    assert [(len(cohort.shared), cohort.own.shape) for cohort in cohorts] == [(600, (8, 1))] * 2
