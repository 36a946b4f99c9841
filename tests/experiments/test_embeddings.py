import numpy as np
import pytest
import timm

from ood.errors import UserError
from ood.experiments.embeddings import embed_views
from ood.models.backbone import Backbone
from ood.models.features import embed


@pytest.fixture
def network():
    return Backbone(timm.create_model("test_vit", img_size=32).eval())


def test_interrupted_extraction_resumes_with_the_same_result(network, rng, monkeypatch):
    images, batch_sizes, forward = rng.integers(0, 256, (300, 32, 32, 3), np.uint8), [], Backbone.standardise
    expected = embed(network, images)

    def interrupt_third_batch(self, x):
        batch_sizes.append(len(x))
        if len(batch_sizes) == 3:
            raise KeyboardInterrupt
        return forward(self, x)

    monkeypatch.setattr("ood.experiments.embeddings.BATCHES_PER_CHUNK", 1)
    monkeypatch.setattr("ood.experiments.embeddings.CHECKPOINT_INTERVAL", 0)
    monkeypatch.setattr(Backbone, "standardise", interrupt_third_batch)
    with pytest.raises(KeyboardInterrupt):
        embed_views(network, images, False, False)
    np.testing.assert_equal(embed_views(network, images, False, False), expected)
    assert batch_sizes == [128, 128, 44, 44]


def test_empty_set_is_refused(network):
    with pytest.raises(UserError, match=r"not \(0, 32, 32, 3\)"):
        embed_views(network, np.empty((0, 32, 32, 3), np.uint8), False, False)


def test_memory_check_covers_the_whole_set(network, monkeypatch):
    images, required_bytes = np.zeros((300, 32, 32, 3), np.uint8), []
    monkeypatch.setattr("ood.experiments.embeddings.BATCHES_PER_CHUNK", 1)
    monkeypatch.setattr("ood.models.backbone.check_memory", lambda size, *_: required_bytes.append(size))
    features, logits = embed_views(network, images, False, False)
    assert required_bytes[1] == features.nbytes + logits.nbytes  # after the first chunk's own check
