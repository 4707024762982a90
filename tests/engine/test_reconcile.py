"""`reconcile` against a model of ranks in which a gradient is a set of named contributions."""

import collections
import random

import pytest

from lockstep.engine.reconcile import (
    BLANK,
    BROKEN,
    CARRIED,
    CLEARED,
    DENSE,
    LATE,
    LIVE,
    SPARSE,
    STALE,
    Action,
    Conflict,
    Goal,
    Report,
    Traits,
    find_conflict,
    reconcile,
)

SEEDS = range(1500)


class Rank:
    """Each bucket has one parameter. `wire` collects what all ranks send in each collective."""

    def __init__(self, number, traits, wire):
        self.number, self.traits, self.wire = number, traits, wire
        self.grads = [collections.Counter() for _ in traits]
        self.results = [collections.Counter() for _ in traits]
        self.fates = [0] * len(traits)
        self.issued, self.in_flight, self.waited = [], {}, []

    def launch(self, index, payload):
        assert index not in self.in_flight, "launched twice without a wait"
        self.in_flight[index] = number = len(self.issued)
        self.issued.append(("reduce", index))
        self.wire[number] += payload

    def launch_gradient(self, index):
        self.launch(index, self.grads[index])
        if self.traits[index].consumes:
            self.grads[index] = collections.Counter()

    def report(self, held):
        return Report(bytes(self.fates), tuple(bytes([has]) for has in held))

    def do(self, action, index):
        if action is Action.LAUNCH:
            self.launch_gradient(index)
        elif action is Action.LAUNCH_ZEROS:
            self.launch(index, collections.Counter())
        elif action is Action.DISCARD:
            del self.in_flight[index]
        elif action in (Action.FINISH, Action.ADD_TO_SHARD) and index in self.in_flight:
            self.waited.append((index, self.in_flight.pop(index)))
        elif action is Action.WIDEN:
            assert index not in self.in_flight
        elif action is Action.ALL_GATHER_SHARDS:
            self.issued.append(("all-gather", index))


def drawn_backward(seed, replanning=False):
    """Ranks after a backward: some failed once before, and some gradients came late."""
    rng = random.Random(seed)
    kinds = [Traits(), Traits(always=True), Traits(widens=True), Traits(True, True)]
    traits = tuple(rng.choices(kinds, k=rng.randint(1, 6)))
    wire = collections.defaultdict(collections.Counter)
    ranks = [Rank(number, traits, wire) for number in range(rng.randint(1, 4))]
    made = [collections.Counter() for _ in traits]
    reports, started = [], []
    for rank in ranks:
        failed, count = rng.random() < 0.15, rng.randint(0, len(traits))
        held, outdated = [], replanning and rng.random() < 0.4
        for index, bucket in enumerate(traits):
            early, late = rng.random() < 0.7, rng.random() < 0.15
            rank.grads[index].update([(rank.number, "early")] * early)
            if index < count and failed:  # A rank that has failed launches nothing early.
                rank.launch(index, collections.Counter(["from a failed backward"]))
                rank.fates[index] = STALE
            elif index < count and outdated:
                rank.launch(index, collections.Counter())
                rank.fates[index] = BLANK
            elif index < count:
                rank.launch_gradient(index)
                rank.fates[index] = LIVE | LATE * late
            rank.grads[index].update([(rank.number, "late")] * late)
            made[index].update([(rank.number, "early")] * early + [(rank.number, "late")] * late)
            held.append(DENSE * (early or late) | CLEARED * bucket.sharded)
        reports.append(rank.report(held))
        started.append(count)
    joint = 0
    for report in reports:
        joint |= int.from_bytes(report.to_bytes(), "big")
    joint = reports[0].like(joint.to_bytes(2 * len(traits), "big"))
    return ranks, started, joint, traits, made


def played(seed, goal):
    """The ranks and what they made, after they have followed `reconcile`; None on a conflict."""
    ranks, started, joint, traits, made = drawn_backward(seed, replanning=goal is Goal.RETIRE)
    if find_conflict(joint, traits):
        return None
    for rank, count in zip(ranks, started, strict=True):
        for action, index in reconcile(count, joint, traits, goal):
            rank.do(action, index)
    for rank in ranks:
        for index, number in rank.waited:
            rank.results[index] += rank.wire[number]
    return ranks, made


def outcomes(goal):
    found = [outcome for seed in SEEDS if (outcome := played(seed, goal))]
    assert len(found) > len(SEEDS) / 2
    return found


@pytest.mark.parametrize("goal", Goal)
def test_all_ranks_issue_the_same_collectives(goal):
    for ranks, _ in outcomes(goal):
        assert all(rank.issued == ranks[0].issued for rank in ranks)


def test_each_contribution_reaches_each_rank_once():
    for ranks, made in outcomes(Goal.AVERAGE):
        for rank in ranks:
            assert rank.results == made and not rank.in_flight


def test_a_retired_plan_loses_nothing():
    for ranks, made in outcomes(Goal.RETIRE):
        for index, wanted in enumerate(made):
            still_local = sum((rank.grads[index] for rank in ranks), collections.Counter())
            for rank in ranks:
                assert rank.results[index] + still_local == wanted and not rank.in_flight
                assert not rank.results[index] or ("all-gather", index) in rank.issued


def test_a_conflict_is_exactly_a_consumed_bucket_that_is_also_a_failed_one():
    for seed in SEEDS:
        ranks, _, joint, traits, _ = drawn_backward(seed)
        lost = [
            index
            for index, bucket in enumerate(traits)
            if bucket.consumes and {LIVE, STALE} <= {rank.fates[index] & ~LATE for rank in ranks}
        ]
        assert find_conflict(joint, traits) == (Conflict(STALE, lost[0]) if lost else None)


@pytest.mark.parametrize(("has", "bit"), [(BROKEN, BROKEN), (CARRIED | CLEARED, CARRIED)])
def test_shards_that_the_ranks_do_not_hold_alike(has, bit):
    joint = Report(bytes([LIVE]), (bytes([CLEARED, has]),))
    assert find_conflict(joint, (Traits(True, True),)) == Conflict(bit, 0, 1)


def test_the_common_step_only_waits():
    joint = Report(bytes([LIVE] * 3), (bytes([DENSE] * 9),) * 3)
    steps = reconcile(3, joint, (Traits(),) * 3, Goal.AVERAGE)
    assert list(steps) == [(Action.FINISH, index) for index in range(3)]


def test_sparse_gradients_stay_sparse_unless_some_rank_has_a_dense_one():
    joint = Report(bytes(2), (bytes([SPARSE]), bytes([SPARSE | DENSE])))
    steps = reconcile(0, joint, (Traits(),) * 2, Goal.AVERAGE)
    assert [step for step in steps if step[0] is not Action.FINISH] == [
        (Action.DENSIFY, 1),
        (Action.LAUNCH, 1),
        (Action.REDUCE_SPARSE, 0),
    ]
