import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from screening_images import load_digits, make_parts, save_backbone, save_images
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from ood.errors import UserError
from ood.experiments.screening import run_screening_study
from ood.screening import Detector, evaluate_labels, screen
from ood.screening.features import FeatureExtractor, FeatureSettings, select_feature_settings
from ood.screening.inputs import collect_images
from ood.screening.scenes import FOLD_COUNT
from ood.sweep import records

FIXTURE = Path(__file__).with_name("digits-version-1.ood")  # fitted on the first 40 zeros of mnist5k


@pytest.fixture(scope="module", autouse=True)
def few_folds():
    """Each fold rebuilds the search indices, which is most of the cost of a small fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ood.screening.scenes.FOLD_COUNT", 6)
        yield


@pytest.fixture(scope="module")
def detector(few_folds):
    return Detector().fit(load_digits(0)[:60])


def test_distances_match_scikit_learn():
    detector = Detector(backbone=save_backbone(), size=64).fit(make_parts(24, 0))
    state, image = detector.state_, Image.fromarray(make_parts(1, 1)[0])
    features = {
        name: x.double().flatten(0, 1).numpy()
        for name, x in detector.extractor_.extract_features(image).items()
    }
    banks = {name: bank.double().numpy() for name, bank in state.banks.items()}

    def compute_mean_distances(name, k, metric):
        return (
            NearestNeighbors(n_neighbors=k, metric=metric)
            .fit(banks[name])
            .kneighbors(features[name])[0]
            .mean(1)
        )

    expected = [
        np.sort(compute_mean_distances("patch", 10, "cosine"))[-3:].mean(),
        np.sqrt(LedoitWolf().fit(banks["image"]).mahalanobis(features["image"])[0]),
        np.sort(compute_mean_distances("detail", 10, "euclidean"))[-3:].mean(),
        compute_mean_distances("colour", 5, "euclidean")[0],
    ]
    (result,) = detector.stream_results(image)
    actual = result.components / state.normalisation.scales + state.normalisation.centres
    np.testing.assert_allclose(actual, expected, rtol=5e-3)


def test_non_square_features_match_timm_with_dynamic_image_size():
    name, image = save_backbone(), Image.fromarray(make_parts(1, 0, (32, 128))[0])
    features = FeatureExtractor(FeatureSettings(name, 64, 1), "cpu").extract_features(image)
    model = timm.create_model(name, pretrained=True, dynamic_img_size=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = ((torch.tensor(np.asarray(image)) / 255 - mean) / std).permute(2, 0, 1)[None]
    (maps,) = model.forward_intermediates(pixels, [3], norm=True, intermediates_only=True)
    for actual, expected in (
        (features["patch"], maps[0].permute(1, 2, 0)),
        (features["image"][0], model(pixels)),
    ):
        torch.testing.assert_close(
            actual.float(), torch.nn.functional.normalize(expected, dim=-1), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("model", ["test_vit", "test_resnet"])
def test_speck_in_a_large_image_is_flagged_and_located(model):
    detector = Detector(backbone=save_backbone(model), size=64).fit(make_parts(20, 0, (192, 384)))
    normal, damaged = make_parts(2, 1, (192, 384))
    damaged[40:43, 300:303] = 20  # under one pixel at the network's resolution
    assert detector.screen_images(damaged).flagged.item()
    quiet_map, anomaly_map = (detector.compute_anomaly_map(image) for image in (normal, damaged))
    row, column = np.unravel_index(anomaly_map.argmax(), anomaly_map.shape)
    assert anomaly_map.shape == (192, 384) and abs(row - 41) < 48 and abs(column - 301) < 48
    assert quiet_map.max() < anomaly_map.max() / 4


def test_colour_and_brightness_are_anomalies(detector):
    unchanged = load_digits(0)[60:100]
    assert detector.screen_images(unchanged).flagged.mean() < 0.2
    for changed in (unchanged[..., None] * np.uint8([1, 0, 0]), unchanged // 20):
        assert detector.screen_images(changed).flagged.all()


def test_bursts_of_images_keep_the_false_alarm_rate(rng):
    def make_scenes(count):
        return [Image.fromarray(x).resize((56, 56), 3) for x in rng.integers(0, 256, (count, 7, 7), np.uint8)]

    def take_shot(scene):
        x, y = rng.uniform(0, 1.1, 2)
        return (
            np.asarray(scene.resize((56, 56), 3, (x, y, x + 54.9, y + 54.9))) * rng.uniform(0.97, 1)
        ).astype(np.uint8)

    known, fresh = (
        [take_shot(x) for x in make_scenes(40) for _ in range(6)],
        [*map(take_shot, make_scenes(100))],
    )
    detector = Detector(0.1).fit(known)
    assert detector.state_.scene_count == 40 and detector.screen_images(fresh).flagged.mean() < 0.2
    with pytest.raises(UserError, match="at least 19 distinct scenes, but the 60 known images show only 10"):
        Detector().fit(known[:60])
    assert Detector(independent=True).fit(known[:24]).state_.scene_count == 24


def test_copies_of_known_images_change_nothing(detector):
    known, new = load_digits(0)[:60], load_digits(4)[:5]
    with_copies = Detector().fit(np.concatenate([known, *[known[:20]] * 4]))
    pd.testing.assert_frame_equal(with_copies.screen_images(new), detector.screen_images(new))
    with pytest.raises(UserError, match="at least 19 distinct scenes, but there are only 10 different"):
        Detector().fit(np.tile(known[:10], (5, 1, 1)))


def test_input_types_and_batches_give_the_same_scores(detector):
    images = load_digits(4)[:20]
    save_images("new", images)
    expected = detector.screen_images(images).score
    pil_images, paths = [Image.fromarray(image) for image in images], sorted(Path("new").iterdir())
    for inputs in (
        "new",
        paths,
        map(str, paths),
        pil_images,
        list(images),
        images[..., None],
        torch.tensor(images),
    ):
        np.testing.assert_allclose(detector.screen_images(inputs).score, expected, atol=1e-5)
    for one in (paths[17], pil_images[17], images[17], np.dstack([images[17]] * 3)):
        assert detector.screen_images(one).score.item() == pytest.approx(expected[17], abs=1e-5)


def test_12_bit_images_use_the_known_scale_and_match_8_bits(detector):
    def convert_to_12_bits(images):
        return (images * (4095 / 255)).round().astype(np.uint16)

    new = np.concatenate([load_digits(0)[60:65], load_digits(0)[65:70] // 16])
    save_images("known", convert_to_12_bits(load_digits(0)[:60]))
    save_images("new", convert_to_12_bits(new))
    Detector().fit("known").save("deep.ood")
    deep_detector = Detector.load("deep.ood")
    scores = [deep_detector.screen_images(path).score.item() for path in sorted(Path("new").iterdir())]
    np.testing.assert_allclose(scores, detector.screen_images(new).score, atol=1e-5)


def test_known_set_is_sampled_beyond_the_limit(monkeypatch):
    monkeypatch.setattr("ood.screening.fitting.MAX_KNOWN_COUNT", 40)
    state = Detector().fit(load_digits(0)).state_
    assert (len(state.images), state.total_count) == (40, 400)


@pytest.mark.parametrize(
    "shape, backbone, size, detail_factor",
    [((28, 28), "gradients", 28, 1), ((28, 28, 3), "dinov2", 224, 1), ((3000, 4000), "dinov2", 336, 4)],
)
def test_default_settings_follow_the_known_images(shape, backbone, size, detail_factor, rng):
    settings = select_feature_settings(collect_images(rng.integers(0, 256, shape, np.uint8)), "auto", None)
    assert backbone in settings.backbone and (settings.size, settings.detail_factor) == (size, detail_factor)


def test_invalid_arguments_raise_user_error(detector, monkeypatch):
    monkeypatch.setattr("ood.screening.features.load_timm_model", None)
    for call, message in [
        (lambda: Detector(size=0), "size must be an integer"),
        (lambda: Detector(5), "rate"),
        (lambda: Detector(0.01).fit(make_parts(30, 0)), r"0\.01 needs at least 99 .* only 30"),
        (lambda: Detector().screen_images(make_parts(1, 0)), "not fitted"),
        (lambda: detector.screen_images(make_parts(2, 0) / 255), "float64"),
        (lambda: detector.screen_images(make_parts(2, 0).transpose(0, 3, 1, 2)), r"\(2, 3, 64, 96\)"),
        (lambda: detector.screen_images([]), "no readable images"),
        (lambda: detector.screen_images("missing"), "No such file"),
        (lambda: detector.compute_anomaly_map(make_parts(2, 0)), "one image"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_saved_detector_needs_no_images_and_checks_its_weights():
    save_images("known", make_parts(20, 0))
    detector, new = Detector(backbone=save_backbone(), size=32).fit("known"), make_parts(9, 1)
    detector.save("parts.ood")
    shutil.rmtree("known")
    pd.testing.assert_frame_equal(Detector.load("parts.ood").screen_images(new), detector.screen_images(new))
    shutil.copytree("weights", "moved")
    save_backbone(seed=1)
    with pytest.raises(UserError, match=r"weights .* differ"):
        Detector.load("parts.ood")
    assert Detector.load("parts.ood", backbone="local-dir:moved").get_threshold() == detector.get_threshold()


def test_version_1_file_gives_its_original_scores():
    table = Detector.load(FIXTURE).screen_images(np.stack([load_digits(label)[50] for label in (0, 1, 8)]))
    np.testing.assert_allclose(table.score, [-0.109, 7.796, 5.11], atol=5e-3)
    assert table.flagged.tolist() == [False, True, True]


def test_rate_can_change_after_loading():
    detector, new = Detector.load(FIXTURE), load_digits(0)[40:90]
    detector.false_alarm_rate = 0.5
    table = detector.screen_images(new)
    assert table.flagged.equals(table.p_value <= 0.5) and table.flagged.equals(
        table.score > detector.get_threshold()
    )
    detector.false_alarm_rate = 0.001
    with pytest.raises(UserError, match="at least 999 distinct scenes"):
        detector.screen_images(new)


def test_damaged_foreign_and_newer_files_raise_user_error(detector):
    content = FIXTURE.read_bytes()
    with safe_open(FIXTURE, "pt") as file:
        save_file(load_file(FIXTURE), "newer", file.metadata() | {"version": "2"})
    save_file({"weight": torch.ones(1)}, "foreign")
    Path("truncated").write_bytes(content[:-100])
    Path("flipped").write_bytes(content[:-100] + bytes([content[-100] ^ 1]) + content[-99:])
    Path("empty").touch()
    causes = {
        "newer": "version 2",
        "foreign": "not a detector",
        "flipped": "checksum",
        "missing": "no detector file",
    }
    for name, cause in (causes | dict.fromkeys(["truncated", "empty"], "damaged")).items():
        with pytest.raises(UserError, match=cause):
            Detector.load(name)
    with pytest.raises(UserError, match="Refusing to overwrite"):
        detector.save("foreign")


def test_labelled_metrics_match_scikit_learn(detector):
    good, bad = (detector.screen_images(load_digits(label)[60:90]) for label in (0, 6))
    metrics = evaluate_labels(detector, good, bad)
    assert metrics.auroc == pytest.approx(roc_auc_score([0] * 30 + [1] * 30, [*good.score, *bad.score]))
    rates = metrics.rates.set_index("false_alarm_rate")
    assert rates.loc[0.05].tolist() == [good.flagged.mean(), bad.flagged.mean()] and 0.01 not in rates.index


def test_screen_ignores_directory_structure_and_sorts_by_score():
    zeros = load_digits(0)
    save_images("known/train", zeros[:15])
    save_images("known/other/deep", zeros[15:40])
    save_images("new/test", zeros[40:45])
    save_images("new", load_digits(4)[:3])
    table = screen("known", "new").table
    assert list(table) == ["file", "score", "p_value", "flagged", "nearest"] and len(table) == 8
    assert table.score.is_monotonic_decreasing and {Path(file).parent.name for file in table.file[:3]} == {
        "new"
    }
    with pytest.raises(UserError, match=r"000\.png is both known and new"):
        screen("known", "known/train")
    shutil.copy("new/000.png", "known/odd.png")
    assert Path(screen("known", "known").table.query("flagged").file.iloc[0]).name == "odd.png"


def test_screen_caches_the_fit_until_the_weights_change(monkeypatch):
    save_images("known", make_parts(20, 0))
    save_images("new", make_parts(2, 1))
    images, extract_features = [], FeatureExtractor.extract_features
    monkeypatch.setattr(
        FeatureExtractor, "extract_features", lambda *args: images.append(0) or extract_features(*args)
    )
    counts = []
    for seed in (0, 0, 1):
        screen("known", "new", backbone=save_backbone(seed=seed), size=32)
        counts.append(len(images))
    assert counts == [22, 24, 46]


def test_code_reproduces_the_recorded_result(monkeypatch):
    monkeypatch.setattr("ood.screening.scenes.FOLD_COUNT", FOLD_COUNT)
    expected = records.read_records("your_images", "quick")["results"]
    actual = run_screening_study(
        known="mnist5k:0-3", unknown=["mnist5k:4-9"], backbone="auto", size="auto", rate=0.05
    )
    columns = ["false_alarms", "caught", "auroc", "n_scenes"]
    np.testing.assert_allclose(actual["results"][columns], expected[columns], atol=2e-3)


def test_loading_falls_back_to_the_hub_and_restores_its_offline_setting(monkeypatch):
    Detector(backbone=save_backbone(), size=32).fit(make_parts(20, 0)).save("a.ood")
    create_model, offline_settings = timm.create_model, []

    def download_model(*arguments, **options):
        offline_settings.append(huggingface_hub.constants.HF_HUB_OFFLINE)
        if offline_settings[-1] and not is_downloaded:
            raise FileNotFoundError
        return create_model(*arguments, **options)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(timm, "create_model", download_model)
    for is_downloaded in (False, True):  # noqa: B007
        Detector.load("a.ood")
    assert offline_settings == [True, False, True] and not huggingface_hub.constants.HF_HUB_OFFLINE
