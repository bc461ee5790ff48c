"""The search for what a failure needs, on inputs that are plain lists of numbers."""

import itertools

import pytest

from servecheck.conformance.evidence.conditions import Search, numbers_in_words


def keep(_, kept):
    return kept


def test_only_the_needed_parts_are_left():
    with Search(list(range(300)), lambda parts: {7, 211} <= set(parts), trials=60) as search:
        search.drop_parts(list, keep)
    assert search.failing == [7, 211]


def test_a_search_that_runs_out_of_trials_keeps_its_best_input():
    with Search(list(range(300)), lambda parts: 299 in parts, trials=2) as search:
        search.drop_parts(list, keep)
        search.conditions.append("never reached")
    assert (search.failing[-1], len(search.failing) < 300, search.conditions) == (299, True, [])


def test_only_factors_that_matter_become_conditions():
    with Search((3, 5, 1), lambda each: each[0] in (3, 4, 5, 7) and each[2] == 1) as search:
        search.vary("in slot {}", range(8), lambda slot: (slot, 5, 1))
        search.vary("with {} rows", range(8), lambda rows: (3, rows, 1))
        search.needs("with rows", (3, 0, 1))
        search.needs("after a RESET", (3, 5, 0))
    assert search.summary() == "only in slot 3 to 5 or 7, and only after a RESET"


@pytest.mark.parametrize(("goal", "edge"), [(0, 1024), (9999, 2047), (1100, 1100)])
def test_the_ends_of_a_failing_range_are_exact(goal, edge):
    assert Search(1500, range(1024, 2048).__contains__).last_failing(1500, goal, int) == edge


def test_a_failure_that_comes_and_goes_is_not_repeatable():
    outcomes = itertools.cycle([True, True, False])
    assert not Search(0, lambda _: next(outcomes)).is_repeatable()


def test_numbers_that_were_not_tried_do_not_split_a_range():
    assert numbers_in_words({1, 8, 16, 32}, [1, 2, 8, 16, 32]) == "1 or 8 to 32"
