from hypothesis import given
from hypothesis import strategies as st

from lockstep.engine import partition


@given(st.lists(st.integers(0, 2**33), min_size=1, max_size=6), st.integers(1, 9))
def test_shards_cover_each_tensor_once_and_cut_at_aligned_marks(numels, shards):
    offsets, total = partition.place(numels, shards)
    assert all(a + n <= b for a, n, b in zip(offsets, numels, [*offsets[1:], total], strict=True))
    for offset, numel in zip(offsets, numels, strict=True):
        parts = [partition.owned(offset, numel, total, rank, shards) for rank in range(shards)]
        borders = [0] + [part.stop for part in parts if part]
        assert [part.start for part in parts if part] == borders[:-1]
        assert borders[-1] == numel
        assert all(border % partition.ALIGNMENT == 0 for border in borders[:-1])


def test_buckets_keep_kinds_apart_and_follow_the_caps():
    items = [
        partition.Item(*item)
        for item in [("a", 4), ("b", 1), ("a", 30), ("a", 4), ("a", 4), ("a", 2)]
    ]
    assert partition.assign(items, [2, 8]) == [[5], [4, 3], [2], [1], [0]]


@given(st.lists(st.integers(1, 2**40), min_size=1, max_size=40), st.integers(1, 9))
def test_whole_tensors_are_balanced_and_lie_in_their_owners_parts(numels, ranks):
    owners = partition.owners(numels, ranks)
    own = [[n for n, owner in zip(numels, owners, strict=True) if owner == r] for r in range(ranks)]
    lightest = min(map(sum, own))
    assert all(sum(costs) - min(costs) <= lightest for costs in own if costs)
    offsets, sizes = partition.place_whole(numels, owners, ranks)
    end = 0
    for offset, numel, owner in sorted(zip(offsets, numels, owners, strict=True)):
        assert max(end, sum(sizes[:owner])) <= offset < end + partition.ALIGNMENT
        assert offset % partition.ALIGNMENT == 0
        end = offset + numel
        assert end <= sum(sizes[: owner + 1])
    assert sum(sizes) < end + partition.ALIGNMENT
