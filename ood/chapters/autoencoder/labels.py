"""Labels and colours of the chapters on autoencoders."""

import re

import pandas as pd

from ood.experiments.better_novelty import PRETRAINED_COMPONENTS
from ood.plots import NAMES

# Okabe and Ito's palette and Tol's, which stay distinct under colour blindness.
COLOURS = {
    "reconstruction": "#D55E00",
    "squared_error": "#E69F00",
    "latent": "#009E73",
    "latent_knn": "#CC79A7",
    "hybrid": "#0072B2",
    "paper": "#D55E00",
    "wide": "#0072B2",
    "denoising": "#56B4E9",
    "vae": "#CC79A7",
    "pixels": "#777777",
    "gradients": "#E69F00",
    "straightened": "#009E73",
}
INVERSES = {  # the suffix of a method: its label, colour and line style
    "": ("pseudo-inverse", "#0072B2", "-"),
    "_plain": ("plain inverse", "#D55E00", "-"),
    "_floored": ("floored inverse", "#000000", "none"),
    "_iqr": ("pseudo-inverse, scaled by quartiles", "#009E73", "--"),
}
SCORES = {
    "reconstruction": "cross-entropy",
    "squared_error": "squared error",
    "relative_error": "relative error",
    "elbo": "ELBO",
    "mahalanobis": "Mahalanobis",
    "mahalanobis_plain": "Mahalanobis, plain inverse",
    "mahalanobis_per_class": "Mahalanobis for each class",
    "mahalanobis_shrunk": "Mahalanobis, normalised and shrunk",
    "knn_euclidean": "Euclidean kNN, k = 5",
    "knn": "cosine kNN, k = 1",
    "lof": "cosine LOF",
    **{f"pca_{k}": f"PCA, {k} components" for k in PRETRAINED_COMPONENTS},
    "hybrid": "hybrid, pseudo-inverse",
    "hybrid_plain": "hybrid, plain inverse",
    "fisher": "p-values: cross-entropy and Mahalanobis",
    "fisher_relative": "p-values: relative error and Mahalanobis",
    "fisher_knn": "p-values: relative error and kNN",
    "fisher_lof": "p-values: relative error and LOF",
}


def format_model(model: str) -> str:
    """Return the display name of a value of the `model` column."""
    if match := re.match(r"vit_([a-z]+)_patch14_(reg4_)?dinov2", model):
        return f"DINOv2 {match[1]}{' with registers' if match[2] else ''}"
    return NAMES.get(model, model)


def format_method(rows: pd.DataFrame) -> str:
    """Return the model and score of one method's rows of `better_novelty`."""
    first = rows.iloc[0]
    return f"{format_model(first.model)}; {SCORES[first.score]}"
