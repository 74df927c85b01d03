"""The store against a plain model of it, under any order of events."""

import asyncio
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agl_ray import emit_reward
from agl_ray.store import SqliteLightningStore
from agl_ray.training.sources.selection import choose_groups, steps_to_queue
from tests.unit.test_store import RETRY, record_of

SIZE, MEMBERS, LAST = 2, 2, 6


@dataclass(eq=False)
class Rollout:
    status: str = "queuing"
    attempts: int = 0
    allowed: int = RETRY.max_attempts
    versions: list = field(default_factory=list)  # of the latest attempt's calls
    reward: float | None = None
    id: str = ""
    saw_restart: bool = False  # of the store, during its latest attempt

    @property
    def finished(self):
        return self.status in ("succeeded", "failed", "cancelled")


@dataclass(eq=False)
class Group:
    task: int
    rollouts: list

    @property
    def finished(self):
        return all(each.finished for each in self.rollouts)

    @property
    def version(self):
        return min((version for each in self.rollouts for version in each.versions), default=LAST)


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.loop = tempfile.TemporaryDirectory(), asyncio.new_event_loop()
        self.store = SqliteLightningStore(Path(self.folder.name, "store.db"))
        self.rollouts, self.queue, self.pool, self.trained, self.dropped = [], [], [], [], []
        self.held = []  # (rollout, the number of the attempt, its id), also of those that count no more
        self.step, self.sent = 1, 0

    def teardown(self):
        self.store.close()
        self.loop.close()
        self.folder.cleanup()

    def send(self, name, *arguments, **options):
        """Twice, as after a lost answer."""
        self.sent += 1
        first, second = (
            self.loop.run_until_complete(self.store.perform(name, arguments, options, str(self.sent))) for _ in range(2)
        )
        assert first == second
        return first

    def ask(self, name, *arguments, **options):
        return self.loop.run_until_complete(getattr(self.store, name)(*arguments, **options))

    def counts(self, rollout, number):
        return number == rollout.attempts and rollout.status in ("preparing", "running")

    def lose(self, rollout):
        rollout.status = "requeuing" if rollout.attempts < rollout.allowed else "failed"
        self.queue += [rollout] * (rollout.status == "requeuing")

    def discard(self, group):
        self.pool.remove(group)
        for rollout in group.rollouts:
            rollout.status = rollout.status if rollout.finished else "cancelled"
        self.queue = [each for each in self.queue if not each.finished]

    @initialize(staleness=st.integers(0, 2))
    def begin(self, staleness):
        self.staleness = staleness
        self.turn_of_the_loop()

    @precondition(lambda self: self.queue)
    @rule()
    def dequeue(self):
        taken, rollout = self.send("dequeue_rollout", f"worker {len(self.held)}"), self.queue.pop(0)
        assert taken.rollout_id == rollout.id
        rollout.status, rollout.attempts, rollout.versions = "preparing", rollout.attempts + 1, []
        rollout.saw_restart = False
        self.held.append((rollout, rollout.attempts, taken.attempt.attempt_id))

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 7))
    def call(self, which):
        rollout, number, attempt_id = self.held[-1 - which % len(self.held)]
        if number == rollout.attempts and rollout.status == "requeuing":
            return  # a suspected attempt that speaks again: tests/unit/test_store.py has those
        record = record_of(self.ask("get_next_span_sequence_id", rollout.id, attempt_id), [1], [2])
        record = replace(record, call=replace(record.call, version=self.step - 1))
        assert self.send("add_call", rollout.id, attempt_id, record) == self.counts(rollout, number)
        if self.counts(rollout, number):
            rollout.status = "running"
            rollout.versions.append(self.step - 1)

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 7), reward=st.sampled_from([None, 0.0, 1.0]))
    def report(self, which, reward):
        rollout, number, attempt_id = self.held[-1 - which % len(self.held)]
        if number == rollout.attempts and rollout.status == "requeuing":
            return
        spans = [] if reward is None else [emit_reward(reward, propagate=False)]
        self.send("finish_attempt", rollout.id, attempt_id, "succeeded" if spans else "failed", last_spans=spans)
        if self.counts(rollout, number) and spans:
            rollout.status, rollout.reward = "succeeded", reward
        elif self.counts(rollout, number) and rollout.versions and not rollout.saw_restart:  # it is the model's doing
            rollout.status = "failed"
        elif self.counts(rollout, number):
            self.lose(rollout)

    @rule(count=st.integers(1, 8), finishing=st.integers(0, 8))
    def run_several(self, count, finishing):
        for place in range(min(count, len(self.queue))):
            self.dequeue()
            self.call(0)
            if place != finishing:
                self.report(0, 1.0)

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 7))
    def worker_dies(self, which):
        place = len(self.held) - 1 - which % len(self.held)
        self.send("release_worker", f"worker {place}")
        if self.counts(*self.held[place][:2]):
            self.lose(self.held[place][0])

    @rule(resumed=st.sampled_from([None, None, "with its workers", "with outside runners"]))
    def store_restarts(self, resumed):
        self.store.close()
        self.store = SqliteLightningStore(Path(self.folder.name, "store.db"))
        for rollout in self.rollouts:
            rollout.saw_restart = True
        if resumed == "with its workers":
            self.send("requeue_interrupted")
            for rollout in [rollout for rollout, number, _ in self.held if self.counts(rollout, number)]:
                rollout.allowed += 1
                self.lose(rollout)
        elif resumed:
            self.send("discard_unfinished_steps", "run", keep_finished=True)
            for group in [group for group in self.pool if not group.finished]:
                self.discard(group)

    @precondition(lambda self: self.step <= LAST)
    @rule()
    def turn_of_the_loop(self):
        oldest = self.step - 1 - self.staleness
        for group in [group for group in self.pool if group.version < oldest]:
            self.discard(group)
            self.dropped.append((self.step, group.task))
        taking = self.take()
        assert taking.stale == sum(step == self.step for step, _ in self.dropped)
        finished, again = [group for group in self.pool if group.finished], {task for _, task in self.dropped}
        awaited = any(each.task in again and each.version == oldest and not each.finished for each in self.pool)
        works = any(each.status == "succeeded" for group in finished for each in group.rollouts)
        assert taking.taken == (len(finished) >= SIZE and not awaited and (works or finished == self.pool))
        self.admit(taking.to_queue)
        if taking.taken:
            self.train(finished)

    def take(self):
        buffer = self.ask("get_group_buffer", "run", self.step)
        chosen, stale = choose_groups(buffer.waiting, SIZE, self.step - 1 - self.staleness)
        buffer = self.send("take_groups", "run", self.step, chosen, stale)
        to_queue = steps_to_queue(buffer, self.step, min(self.step + self.staleness, LAST), SIZE)
        return SimpleNamespace(taken=buffer.is_taken, stale=buffer.dropped, to_queue=to_queue)

    def admit(self, steps):
        horizon = SIZE * min(self.step + self.staleness, LAST)
        lacking = sorted(set(range(horizon)) - {group.task for group in self.pool + self.trained})
        assert steps == sorted({task // SIZE + 1 for task in lacking})
        for step in steps:
            self.send("queue_groups", "run", step, list(range(SIZE * step - SIZE, SIZE * step)), MEMBERS, RETRY, 0)
        queued = iter(self.ask("query_rollouts")[len(self.rollouts) :])
        for task in lacking:
            rollouts = [Rollout(id=next(queued).rollout_id) for _ in range(MEMBERS)]
            self.pool.append(Group(task, rollouts))
            self.rollouts += rollouts
            self.queue += rollouts

    def train(self, finished):
        taken = [[(each.rollout_id, each.reward) for each in group.outcomes] for group in self.taken()]
        chosen = [group for group in finished if [(each.id, each.reward) for each in group.rollouts] in taken]
        assert len(chosen) == len(taken) == SIZE
        self.send("commit_step", "run", self.step, {}, {each.id: [] for group in chosen for each in group.rollouts})
        self.pool, self.trained = [each for each in self.pool if each not in chosen], self.trained + chosen
        position, done = self.ask("get_data_position", "run", self.step), {group.task for group in self.trained}
        behind, ahead = ({SIZE * step - SIZE + place for step, place in each} for each in vars(position).values())
        assert set(range(SIZE * self.step)) - behind | ahead == done
        assert len(done) == SIZE * self.step
        self.step += 1

    def taken(self):
        return self.ask("get_groups", "run", self.step, "train")

    @invariant()
    def agree(self):
        stored = {each.rollout_id: each.status for each in self.ask("query_rollouts")}
        assert stored == {each.id: each.status for each in self.rollouts}


TestStoreAndModel = StoreAndModel.TestCase
TestStoreAndModel.settings = settings(max_examples=25, stateful_step_count=60)
