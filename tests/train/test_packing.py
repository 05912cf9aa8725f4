import numpy as np
import pytest

from support.segments import after_context, random_segments
from tooltune.data.segment import Segment
from tooltune.model.tree import build_tree
from tooltune.train.packing import TreeLimits, pack


def trees_by_rank(bundles, ranks, max_tokens, efficient_tokens, max_trunk_tokens=0):
    plan = pack(bundles, ranks, TreeLimits(max_tokens, efficient_tokens, max_trunk_tokens, trunk_step=2))
    return [[tree for grove in groves for tree in grove.trees] for groves in plan]


@pytest.mark.parametrize("seed", range(25))
def test_each_segment_is_placed_once_and_trees_keep_to_the_budget(seed):
    segments = after_context(random_segments(seed, count=18), seed % 5 * 3)
    bundles = [segments[start : start + 1 + seed % 3] for start in range(0, 18, 1 + seed % 3)]
    plan = trees_by_rank(bundles, 1 + seed % 4, max_tokens=45, efficient_tokens=30, max_trunk_tokens=10)
    placed = sorted(place for trees in plan for tree in trees for place in tree)
    assert placed == [(index, part) for index, bundle in enumerate(bundles) for part in range(len(bundle))]
    for trees in plan:
        for tree in trees:
            members = [bundles[index][part] for index, part in tree]
            assert len(build_tree(members)) <= max(45, *(len(build_tree([member])) for member in members))
    for index, bundle in enumerate(bundles):
        homes = {(rank, id(tree)) for rank, trees in enumerate(plan) for tree in trees if index in dict(tree)}
        assert len({rank for rank, _ in homes}) == 1
        assert len(homes) == 1 or len(build_tree(bundle)) > 45


def test_ranks_get_about_the_same_number_of_tokens():
    bundles = [random_segments(seed, count=1, longest_branch=200) for seed in range(64)]
    loads = [
        len(build_tree([bundles[index][0] for index, _ in tree])) for (tree,) in trees_by_rank(bundles, 4, 10**6, 10**6)
    ]
    assert max(loads) - min(loads) < 250 < min(loads)


def test_a_large_tree_takes_only_rows_that_share_with_it():
    def rows(prefix):
        return [[Segment(np.array([1] * prefix + [row] * 50, np.int32), np.ones(prefix + 50))] for row in range(2, 10)]

    assert [len(tree) for tree in trees_by_rank(rows(prefix=50), 1, 1000, 120)[0]] == [8]
    assert [len(tree) for tree in trees_by_rank(rows(prefix=2), 1, 1000, 120)[0]] == [2, 2, 2, 2]


def test_rows_with_one_long_context_share_it_as_a_trunk():
    def rows(token, context, count):
        ids = [[1, 1] + [token] * context + [row] * 50 for row in range(20, 20 + count)]
        return [[Segment(np.array(row, np.int32), np.arange(len(row)) >= 2 + context)] for row in ids]

    bundles = rows(3, 5, 1) + rows(4, 200, 6) + rows(5, 5, 1) + rows(6, 100, 4) + rows(7, 30, 2)
    (groves,) = pack(bundles, 1, TreeLimits(1000, 125, 1000, trunk_step=8))
    shapes = [(trunk, [len(tree) for tree in trees]) for trunk, trees in groves]
    assert shapes == [(200, [2, 2, 2]), (96, [2, 2]), (0, [2, 2])]
    (groves,) = pack(bundles, 1, TreeLimits(300, 125, 50, trunk_step=8))
    assert max(grove.trunk_tokens for grove in groves) == 48


def test_a_few_common_tokens_do_not_make_a_trunk():
    ids = [[1] * 20 + [row] * 900 for row in range(2, 6)]
    bundles = [[Segment(np.array(row, np.int32), np.arange(len(row)) >= 30)] for row in ids]
    (groves,) = pack(bundles, 1, TreeLimits(4096, 1024, 1000, trunk_step=8))
    assert [(trunk, len(trees)) for trunk, trees in groves] == [(0, 4)]
