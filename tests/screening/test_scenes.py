"""Seeded simulations of the false-alarm rate, on vectors in place of images."""

import numpy as np
import pytest

from ood.scorers import p_values
from ood.screening.scenes import compute_p_value, compute_scene_weights, find_scenes, split_folds

DIMENSION = 48


def normalise_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def sample_bursts(rng, lengths, noise=0.15):
    scenes = rng.normal(size=(len(lengths), DIMENSION)).repeat(lengths, 0)
    return scenes + noise * rng.normal(size=scenes.shape)


def sample_video(rng, length, correlation=0.97):
    frames = rng.normal(size=(length, DIMENSION))
    for index in range(1, length):
        frames[index] = correlation * frames[index - 1] + np.sqrt(1 - correlation**2) * frames[index]
    return frames


def sample_exposures(rng):
    """Six exposures of each scene, where the exposure moves every scene in one shared direction."""
    return (
        sample_bursts(rng, [6] * 40, 0.1) + np.tile(np.linspace(-2, 2, 6), 40)[:, None] * np.eye(DIMENSION)[0]
    )


def measure_false_alarms(known, fresh, rate):
    known, fresh = normalise_rows(known), normalise_rows(fresh)
    same_scene, held_out = find_scenes(known), np.empty(len(known))
    for indices, excluded in split_folds(same_scene):
        held_out[indices] = (1 - known[indices] @ known[~excluded].T).min(1)
    weights = compute_scene_weights(same_scene)
    return np.mean(
        [compute_p_value(score, held_out, weights) <= rate for score in (1 - fresh @ known.T).min(1)]
    )


KNOWN_SETS = {
    "independent": lambda rng: sample_bursts(rng, [1] * 99),
    "copies": lambda rng: sample_bursts(rng, [5] * 39, noise=0),
    "short bursts": lambda rng: sample_bursts(rng, [6] * 39),
    "long bursts": lambda rng: rng.permutation(sample_bursts(rng, [35] * 19)),
    "uneven bursts": lambda rng: rng.permutation(sample_bursts(rng, [150, 40, 12, 3, 2] + [1] * 54)),
    "exposures": sample_exposures,
    "video clips": lambda rng: np.concatenate([sample_video(rng, 15) for _ in range(29)]),
    "shuffled video clips": lambda rng: rng.permutation(KNOWN_SETS["video clips"](rng)),
    "dominant burst": lambda rng: sample_bursts(rng, [200] + [1] * 38),
}


@pytest.mark.parametrize("name", KNOWN_SETS)
def test_false_alarm_rate_matches_the_requested_rate(name, rng):
    rates = [
        measure_false_alarms(KNOWN_SETS[name](rng), rng.normal(size=(60, DIMENSION)), 0.1) for _ in range(25)
    ]
    assert 0.05 < np.mean(rates) < 0.13


def test_false_alarm_rate_is_bounded_for_one_continuous_video(rng):
    rates = [
        measure_false_alarms(sample_video(rng, 700, 0.85), rng.normal(size=(100, DIMENSION)), 0.1)
        for _ in range(4)
    ]
    assert 0.02 < np.mean(rates) < 0.13


def test_scenes_of_a_video_do_not_depend_on_the_order_of_its_frames(rng):
    frames, order = normalise_rows(sample_video(rng, 300)), rng.permutation(300)
    np.testing.assert_array_equal(find_scenes(frames[order]), find_scenes(frames)[np.ix_(order, order)])


def test_dominant_cluster_with_few_outliers_is_not_a_burst(rng):
    assert compute_scene_weights(find_scenes(normalise_rows(sample_bursts(rng, [150, 1, 1, 1])))).sum() > 140


@pytest.mark.parametrize("lengths", [[6] * 10, [200] * 3, [40] * 12, [2] * 30])
def test_scene_count_does_not_depend_on_burst_length(lengths, rng):
    weights = compute_scene_weights(find_scenes(normalise_rows(sample_bursts(rng, lengths))))
    assert weights.sum() == pytest.approx(len(lengths))


def test_classes_and_fixed_cameras_are_not_bursts(rng):
    classes = sample_bursts(rng, [50] * 3, noise=0.4)
    fixed_camera = 5 + rng.normal(size=(150, 3)) @ rng.normal(size=(3, DIMENSION)) * 0.1
    fixed_camera += 0.05 * rng.normal(size=fixed_camera.shape)
    for vectors in (classes, fixed_camera):
        assert compute_scene_weights(find_scenes(normalise_rows(vectors))).sum() > 100


def test_folds_hold_out_each_image_once_with_its_scene(rng):
    same_scene = find_scenes(
        normalise_rows(np.concatenate([sample_video(rng, 60, 0.8), sample_bursts(rng, [3] * 90)]))
    )
    folds = list(split_folds(same_scene))
    assert sorted(np.concatenate([indices for indices, _ in folds])) == list(range(330))
    assert all(np.array_equal(excluded, same_scene[indices].any(0)) for indices, excluded in folds)


def test_p_values_equal_the_unweighted_ones_when_each_scene_repeats(rng):
    held_out, scores = rng.integers(20, size=(2, 30))
    actual = [compute_p_value(score, held_out.repeat(7), np.full(210, 1 / 7)) for score in scores]
    np.testing.assert_allclose(actual, p_values(scores, held_out))
