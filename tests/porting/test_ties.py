import numpy as np
import pytest

from porting.parity.ties import Choices, Referee

# One point faces three of another body: two equally near, and one 1 mm farther.
POINTS = np.float32([[[0, 0, 2], [0, 0, 0], [0, 0, 0]], [[1, 0, 2], [0, 1, 2], [-1.001, 0, 2]]])
MASK = np.array([[True, False, False], [True, True, True]])


def settle(ours, theirs, points=POINTS, moved=0.0):
    """Both sides are right about the second body. Returns the first point's vector, ties and mismatches."""

    def vectors(points, first):
        return np.float32([[first, first, first], points[0, 0] - points[1]])

    referee = Referee(Choices.of(points[None, None], vectors(points, ours)[None, None], MASK[None]))
    points = points + np.float32(moved)
    settled = referee.settle(points.reshape(1, -1, 3), vectors(points, theirs).reshape(1, -1, 3))
    assert referee.points == 4
    return settled[0, 0].tolist(), referee.ties, referee.mismatches


def test_agreement_is_neither():
    assert settle([1, 0, 0], [1, 0, 0]) == ([1, 0, 0], 0, 0)


def test_a_tie_goes_our_way():
    assert settle([1, 0, 0], [0, 1, 0]) == ([1, 0, 0], 1, 0)


def test_a_tie_with_the_floor():
    low = POINTS - np.float32([0, 0, 1])
    low[1, 2, 2] = 5
    assert settle([0, 0, -1], [1, 0, 0], low) == ([0, 0, -1], 1, 0)


@pytest.mark.parametrize(
    "ours", [[-1.001, 0, 0], [0, 0, -2], [0, -1, 0], [np.nan] * 3], ids=["farther", "floor", "no vertex", "nan"]
)
def test_a_wrong_choice_of_ours_is_a_mismatch_and_is_not_passed_on(ours):
    vector, ties, mismatches = settle(ours, [1, 0, 0])
    assert (vector, ties) == ([1, 0, 0], 0)
    assert mismatches >= 1


def test_the_authors_rounding_explains_a_millimetre_only_far_from_the_origin():
    assert settle([1, 0, 0], POINTS[1, 2] - POINTS[0, 0])[1:] == (0, 1)
    far = POINTS + np.float32([64, 64, 0])
    assert settle([1, 0, 0], far[1, 2] - far[0, 0], far) == ([1, 0, 0], 1, 0)


def test_drift_in_a_rollout_can_make_a_tie():
    moved = np.zeros_like(POINTS)
    moved[1, 2, 0] = 0.002
    assert settle([1, 0, 0], (POINTS + moved)[1, 2] - POINTS[0, 0], moved=moved) == ([1, 0, 0], 1, 0)
