import itertools
import math
import random

import pytest

from tensorkiln.partition.assignment import HOST, solve_min_cut


def compute_total_cost(offloaded, costs, transfers):
    compute_cost = sum(pair[index in offloaded] for index, pair in enumerate(costs))
    return compute_cost + sum(cost for cost, endpoints in transfers if len({p in offloaded for p in endpoints}) > 1)


@pytest.mark.parametrize("seed", range(10))
def test_the_assignment_cost_matches_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(30):
        count = rng.randint(1, 7)
        costs = [
            (rng.uniform(0, 50), rng.choice((math.inf, rng.uniform(0, 9), rng.uniform(0, 50)))) for _ in range(count)
        ]
        transfers = [
            (rng.uniform(0, 15), rng.choices([HOST, *range(count)], k=rng.randint(2, 4))) for _ in range(count * 2)
        ]
        subsets = (set(s) for size in range(count + 1) for s in itertools.combinations(range(count), size))
        min_cost = min(compute_total_cost(subset, costs, transfers) for subset in subsets)
        assert compute_total_cost(solve_min_cut(costs, transfers), costs, transfers) == pytest.approx(min_cost)


def test_a_tie_is_assigned_to_the_host():
    assert solve_min_cut([(5, 3)], [(2, [HOST, 0])]) == set()
