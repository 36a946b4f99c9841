"""The CIFAR classifiers that Part II scores: those trained here, and one trained by someone else."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ood.cache import remember
from ood.errors import UserError
from ood.experiments.image_sets import ImageSets
from ood.models import cifar_resnet
from ood.models.backbone import Backbone
from ood.models.checkpoints import load_weights, read_state_dict
from ood.models.classifier import WEIGHT_DECAY, train_classifier
from ood.models.rotations import RotationEnsemble
from ood.paths import data_folder

IMAGE_SIZE = 32  # at which directories are read
OUTSIDE_BACKBONE = "cifar10-resnet56"


def load_or_train_backbone(
    sets: ImageSets, recipe: dict[str, Any], device: str
) -> tuple[Backbone, pd.DataFrame]:
    """Return a ResNet and its losses. Jobs with the same keywords of `train_classifier` share one training."""
    recipe = {"weight_decay": WEIGHT_DECAY, "rotations": False, "device": device} | recipe
    model, history = remember(train_classifier, np.asarray(sets.train), sets.labels, **recipe)
    return Backbone((RotationEnsemble(model) if recipe["rotations"] else model).to(device)), history


def find_outside_weights(known: str) -> Path:
    """Return the path of the outside ResNet-56's weights, after checking that it was trained on `known`."""
    if known != "cifar10":
        raise UserError(f"The outside ResNet-56 requires known='cifar10', its training set; got {known=}.")
    paths = [data_folder() / f"{OUTSIDE_BACKBONE}{suffix}" for suffix in (".safetensors", ".th")]
    if not (existing := [path for path in paths if path.is_file()]):
        raise UserError(
            f"{paths[1]} is missing. Download pretrained_models/resnet56-4bfd9763.th from Yerlan Idelbayev's "
            "https://github.com/akamaster/pytorch_resnet_cifar10, and save it under that name."
        )
    return existing[0]


def load_outside_backbone(known: str, device: str) -> Backbone:
    """Return the outside ResNet-56, with the input statistics that it was trained with."""
    model = cifar_resnet.CifarResNet()
    load_weights(model, read_state_dict(find_outside_weights(known)))
    return Backbone(model.to(device), cifar_resnet.MEAN, cifar_resnet.STD)
