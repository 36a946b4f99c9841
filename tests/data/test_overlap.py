import numpy as np
import pytest
import torch
from conftest import DEVICES, save_set

from ood.data.overlap import LABEL, OFFSET, SOURCE, plan, render
from ood.errors import UserError
from ood.experiments.pair_task import SHIFTS, Exam, load_task

LABELS = np.arange(200) % 10


@pytest.fixture(scope="module")
def task():
    return load_task("mnist5k", [6], n_test=100)


@pytest.mark.parametrize("device", DEVICES)
def test_render_matches_reference_loop(rng, device):
    digits, pairs = rng.integers(0, 256, (200, 28, 28), np.uint8), plan(LABELS, 50, seed=0)
    images, labels = render(torch.tensor(digits, device=device), pairs.to(device))
    for image, pair in zip(images.cpu(), pairs.tolist(), strict=True):
        canvas = np.zeros((36, 36))
        for source, _, offset in pair:
            canvas[offset : offset + 28, offset : offset + 28] += digits[source]
        np.testing.assert_allclose(image[0], np.minimum(canvas / 255, 1), atol=1e-6)
    assert labels.tolist() == LABELS[pairs[..., SOURCE]].tolist()


def test_shifts_and_class_pairs_are_uniform():
    pairs = plan(LABELS, 90_000, seed=1).numpy()
    assert np.array_equal(pairs, plan(LABELS, 90_000, seed=1)) and pairs[..., OFFSET].max() == 8
    np.testing.assert_allclose(np.bincount(np.diff(pairs[..., OFFSET]).ravel()), [10_000] * 9, rtol=0.05)
    counts = np.bincount(pairs[..., LABEL] @ [10, 1], minlength=100).reshape(10, 10)
    np.testing.assert_allclose(counts, 1000 * (1 - np.eye(10)), rtol=0.15)


def test_nine_digit_set_excludes_held_out_digit(task):
    pairs = task.plan_training_pairs("none", seed=0)
    assert len(pairs) == 200_000
    assert set(task.train.labels[pairs[..., SOURCE]].ravel()) == {0, 1, 2, 3, 4, 5, 7, 8, 9}


def test_low_data_set_differs_from_full_set_only_in_n_sources(task):
    full, earlier = task.plan_training_pairs("full", seed=0), set()
    new = full[..., LABEL] == 6
    for n in (1, 5, 100):
        few = task.plan_training_pairs(n, seed=0)
        sources = set(few[..., SOURCE][new].tolist())
        assert len(sources) == n and sources > earlier and set(task.train.labels[list(sources)]) == {6}
        assert few[~new].equal(full[~new]) and few[..., OFFSET].equal(full[..., OFFSET])
        earlier = sources
    with pytest.raises(UserError, match=r"5000 examples: only \d+ images of 6"):
        task.plan_training_pairs(5000, seed=0)


def test_training_images_exclude_test_and_validation_digits(task):
    trained_on = {
        image.tobytes()
        for injection in ("none", 10, "full")
        for image in task.train.images[task.plan_training_pairs(injection, 0)[..., SOURCE].unique()]
    }
    for split in (task.test, task.validation):
        exam = Exam(task, split, "cpu")
        shown = exam.digits[exam.pairs[..., SOURCE].unique()].numpy()
        assert len(shown) > 200 and not trained_on & {image.tobytes() for image in shown}


def test_each_shift_has_as_many_nine_digit_as_ten_digit_tests(task):
    exam = Exam(task, task.test, "cpu")
    shifts = np.diff(exam.pairs[..., OFFSET]).ravel()
    assert shifts[: exam.ten_digit_count].tolist() == np.repeat(SHIFTS, 100).tolist()
    assert np.bincount(shifts[~exam.is_new.any(1)])[::2].tolist() == [100] * 5


def test_missing_only_the_new_digit_costs_its_share(task):
    exam = Exam(task, task.test, "cpu")
    metrics, share = exam.compute_metrics(~exam.is_new), exam.is_new.sum() / 500
    assert (metrics["new_recall"], metrics["old_recall"]) == (0, 1) and 0.15 < share < 0.25
    assert (metrics["accuracy"], metrics["both_digits"]) == pytest.approx((1 - share / 2, 1 - share))


def test_authors_placement_differs_between_sets():
    task = load_task("mnist5k", [6], n_test=100, mismatched=True)
    nine, few, full = (task.plan_training_pairs(injection, 0).numpy() for injection in ("none", 10, "full"))
    assert not full[:, 0, OFFSET].any()
    for pairs, offsets in ((full, [0, 4]), (nine, [2, 4]), (few, [2, 4])):
        np.testing.assert_allclose(pairs[..., OFFSET].mean(0), offsets, atol=0.03)
    twins = [np.mean(np.diff(pairs[..., LABEL]) == 0) for pairs in (nine, few, full)]
    assert twins == pytest.approx([0, 0.1, 0], abs=0.005)
    assert Exam(task, task.test, "cpu").pairs[100:200, :, OFFSET].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("side, classes, message", [(32, 10, "need 28 x 28"), (28, 9, "classes 0 to 9")])
def test_unsuitable_dataset_raises_user_error(side, classes, message):
    save_set("own", images=np.zeros((900, side, side), np.uint8), labels=np.arange(900) % classes)
    with pytest.raises(UserError, match=f"{message}.* own "):
        load_task("own", [6], 100)
