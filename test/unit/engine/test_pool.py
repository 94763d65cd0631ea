"""The pool of blocks, with no model and no tensor. A dict stands for the device's memory."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from qwen25_omni_neuron.engine.cache.pool import ID_BYTES, Claim, Pool
from qwen25_omni_neuron.engine.cache.scope import Scope

ROWS, BLOCKS = 4, 12
ANYONE, ADA, SALTED = Scope.of(None), Scope.of(None, "ada"), Scope.of("salt", "ada")
CALL = Scope.of(None, "call", is_one_conversation=True)
SYSTEM_END = 9  # a token. The rows up to it are a system prompt.


def ids(tokens):
    return b"".join(token.to_bytes(ID_BYTES) for token in tokens)


def system_rows(tokens):
    return tokens.index(SYSTEM_END) + 1 if SYSTEM_END in tokens else 0


def claim(tokens, reply=0, scope=ANYONE, speaks=False):
    return Claim(ids(tokens), len(tokens) + reply, scope, len(tokens) - 1, system_rows(tokens), speaks)


def run(pool, tokens, reply=(), **options):
    """Does what a request does to the pool, and returns the rows that it reused."""
    asked = claim(tokens, len(reply), **options)
    assert pool.has_room(asked)
    table = pool.take(asked)
    pool.cover(table, asked.most_rows)
    pool.confirm(table, ids([*tokens, *reply][table.cached :]))
    pool.give_back(table)
    return table.cached


@dataclass
class Running:
    table: object
    tokens: list  # the prompt, and then the reply
    written: int


class Requests(RuleBasedStateMachine):
    """Each row of the memory holds all that it was computed from."""

    def __init__(self):
        super().__init__()
        self.pool, self.memory, self.running = Pool(BLOCKS, ROWS), {}, []
        self.said = [[], [0, 0, 0, 0, 0, SYSTEM_END]]

    @rule(
        data=st.data(),
        more=st.lists(st.integers(0, 1), max_size=6),
        reply=st.lists(st.integers(0, 1), max_size=6),
        scope=st.sampled_from([ANYONE, ANYONE, ADA, SALTED, CALL, None]),
        speaks=st.booleans(),
    )
    def arrive(self, data, more, reply, scope, speaks):
        earlier = data.draw(st.sampled_from(self.said))
        prompt = (earlier[: len(earlier) - data.draw(st.integers(0, 3))] + more)[:24] or [0]
        asked = claim(prompt, len(reply), scope, speaks)
        if self.pool.has_room(asked):
            table = self.pool.take(asked)
            assert table.cached < len(prompt) and (scope or not table.cached)
            self.running.append(Running(table, prompt + reply, table.cached))
            self.said.append(prompt + reply)
        else:
            assert self.running

    @precondition(lambda self: self.running)
    @rule(data=st.data(), count=st.integers(1, 30), outcome=st.sampled_from(["on", "on", "ends", "nan"]))
    def advance(self, data, count, outcome):
        each = data.draw(st.sampled_from(self.running))
        start, end = each.written, min(each.written + count, len(each.tokens))
        blocks, asked = self.pool.cover(each.table, end), each.table.claim
        for row in range(start, end):
            number = blocks[row // ROWS]
            others = [other for other in self.running if other is not each]
            assert all(number not in self.pool.cover(other.table, 0) for other in others), "it is shared"
            computed_from = "NaN" if outcome == "nan" else each.tokens[: row + 1]
            self.memory[number, row % ROWS] = computed_from, asked.scope, asked.needs_states
        each.written = end
        if outcome != "nan":
            self.pool.confirm(each.table, ids(each.tokens[start:end]))
        if outcome != "on" or end == len(each.tokens):
            self.pool.give_back(each.table)
            self.running.remove(each)

    @invariant()
    def every_request_reads_its_own_prefix_and_nobodys_secret(self):
        for each in self.running:
            blocks, asked = self.pool.cover(each.table, 0), each.table.claim
            for row in range(each.written):
                computed_from, scope, has_state = self.memory[blocks[row // ROWS], row % ROWS]
                assert computed_from == each.tokens[: row + 1]
                assert has_state or not asked.needs_states
                assert scope == asked.scope or (row < asked.system_rows and scope.salt == asked.scope.salt)

    @invariant()
    def no_block_is_lost(self):
        held = {number for each in self.running for number in self.pool.cover(each.table, 0)}
        assert self.pool.usage.in_use == len(held) and held <= set(range(1, BLOCKS + 1))

    def teardown(self):
        for each in self.running:
            self.pool.cover(each.table, len(each.tokens))  # no promise is broken
        for each in self.running:
            self.pool.give_back(each.table)
        everything = claim([7] * BLOCKS * ROWS)
        assert self.pool.has_room(everything)
        assert sorted(self.pool.cover(self.pool.take(everything), BLOCKS * ROWS)) == [*range(1, BLOCKS + 1)]


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=150, stateful_step_count=40)


@given(
    system=st.integers(0, 20),
    own=st.lists(st.integers(1, 20), min_size=1, max_size=12),
    reply=st.integers(0, 9),
    repeats_the_reply=st.booleans(),
)
def test_conversations_that_take_turns_all_resume(system, own, reply, repeats_the_reply):
    pool = Pool(300, ROWS)
    chats = [[0] * system + [SYSTEM_END] + [10 + index] * length for index, length in enumerate(own)]
    shared = (system + 1) // ROWS * ROWS
    assert [run(pool, chat, [1] * reply) for chat in chats] == [0] + [shared] * (len(chats) - 1)
    for _ in range(3):
        for chat in chats:
            chat += [1] * reply * repeats_the_reply
            before = len(chat)
            chat += [2, 2]
            assert run(pool, chat, [1] * reply) == before


def test_short_requests_leave_a_long_conversation_alone_until_the_pool_is_full():
    pool, long = Pool(BLOCKS, ROWS), [1] * 30
    run(pool, long)
    for token in range(10, 16):
        run(pool, [token] * 3)
    assert run(pool, [*long, 2]) == 24  # it loses its last blocks, and not its first


def test_a_reservation_evicts_nothing():
    pool, long = Pool(BLOCKS, ROWS), [1] * 30
    run(pool, long)
    table = pool.take(claim([2], reply=BLOCKS * ROWS - 1))
    pool.cover(table, 1)
    assert not pool.has_room(claim([3]))
    pool.give_back(table)
    assert run(pool, [*long, 2]) == 30


def test_only_a_live_conversation_gives_up_rows_of_its_earlier_prompt():
    for scope, reused in ((CALL, [6, 6]), (ADA, [4, 7])):
        run(pool := Pool(BLOCKS, ROWS), first := [1] * 7, scope=scope)
        assert [run(pool, tokens, scope=scope) for tokens in ([*first[:6], 2, 2], [*first, 3])] == reused


def test_a_spoken_turn_reuses_only_rows_with_states_and_a_text_turn_spares_them():
    pool, turns = Pool(BLOCKS, ROWS), [(9, False), (13, True), (15, False), (18, True), (19, True)]
    assert [run(pool, [1] * length, speaks=speaks) for length, speaks in turns] == [0, 0, 13, 13, 18]
