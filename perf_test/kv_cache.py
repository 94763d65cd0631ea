"""Measures the paged KV cache: what follow-ups reuse, the allocator's time, and a step over scattered blocks.

python perf_test/kv_cache.py COMPILED

COMPILED needs a `kv_cache_tokens` that holds 32 conversations of 2,000 tokens, such as 81920.
A stand-in reuses a little under 100%, because its random reply is tokenised differently when it comes back.
"""

import itertools
import sys
import time
from statistics import median

import torch

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.engine.cache.pool import ID_BYTES, Claim, Pool
from qwen25_omni_neuron.engine.cache.scope import Scope
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, blocks_for

CONVERSATIONS, TOKENS, TURNS, REPLY = 32, 2000, 3, 16


def reused_shares(omni: Omni) -> list[float]:
    """For each follow-up, the share of the earlier prompt and reply that came from the cache."""
    chats = [[{"role": "user", "content": f"{number}:"}] for number in range(CONVERSATIONS)]
    for chat in chats:
        while omni.count(chat).prompt_tokens < TOKENS:
            chat[0]["content"] += " The ducks are on the pond."
    shares, histories = [], []
    for _ in range(1 + TURNS):
        replies = omni.generate_batch(chats, max_new_tokens=REPLY)
        cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
        shares += [rows / history for rows, history in zip(cached, histories, strict=False)]
        histories = [reply.usage.total_tokens for reply in replies]
        for chat, reply in zip(chats, replies, strict=True):
            chat += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Go on."}]
    return shares


def allocator_seconds(pools: list[Pool]) -> list[float]:
    """The time for each decode step of a request, with its admission and its end, in pools that are full."""
    numbers, steps = itertools.count(), 256

    def request(pool: Pool, steps: int) -> float:
        row = next(numbers).to_bytes(ID_BYTES)
        claim, began = Claim(row * TOKENS, TOKENS + steps, Scope.of(None), TOKENS - 1), time.perf_counter()
        assert pool.has_room(claim)
        table = pool.take(claim)
        for rows in range(TOKENS, TOKENS + steps):
            pool.cover(table, rows)
            pool.confirm(table, claim.prompt if rows == TOKENS else row)
        pool.give_back(table)
        return (time.perf_counter() - began) / steps

    for pool in pools:
        while pool.usage.empty:
            request(pool, 1)
    return [*map(median, zip(*([request(pool, steps) for pool in pools] for _ in range(300)), strict=True))]


def step_seconds(omni: Omni) -> list[float]:
    """A Thinker step after `TOKENS` rows, in blocks that lie side by side and in scattered ones."""
    runner, count = omni.engine.model.runner("thinker"), blocks_for(TOKENS + 1)
    tables = range(1, 1 + count), range(3 * count, count, -2)

    def run(table: range, start: int, tokens: int) -> float:
        positions, began = torch.arange(start, start + tokens).expand(3, -1), time.perf_counter()
        runner.run([Run(table, start, (runner.embed([0] * tokens),), positions)])
        return time.perf_counter() - began

    for table, start in itertools.product(tables, range(0, TOKENS, 100)):
        run(table, start, 100)
    return [
        *map(median, zip(*([run(table, TOKENS, 1) for table in tables] for _ in range(100)), strict=True))
    ]


def main(compiled: str) -> None:
    """Prints each measurement."""
    small, large = allocator_seconds([Pool(blocks, BLOCK_ROWS) for blocks in (3_000, 30_000)])
    print(
        f"The allocator's step: {small * 1e6:.2f} us, and {large / small:.2f} times that in 10 times the pool"
    )
    with Omni.load(compiled, progress=False) as omni:
        shares = reused_shares(omni)
        print(f"Reused of a follow-up's history: at least {min(shares):.1%}, median {median(shares):.1%}")
        in_line, scattered = step_seconds(omni)  # last, since it writes over the cache
        print(f"A step: {in_line * 1e3:.2f} ms, and {scattered / in_line:.3f} times that in scattered blocks")


if __name__ == "__main__":
    main(*sys.argv[1:])
