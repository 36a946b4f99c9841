"""The `last_layer` chapter's findings: claims L3, L4, L6 and L10 of Szyc et al. (2021), and each section's answer."""

import pandas as pd

from ood.chapters.lof.claims.szyc import LOFS, MATCH, format_lead
from ood.chapters.lof.labels import SINGLE_LAYER
from ood.plots import NAMES
from ood.report import (
    Claim,
    Finding,
    Outcome,
    Verdict,
    format_list,
    format_provenance,
    judge_claims,
    judge_conditions,
)

HARD = ["imagenet-2010", "imagenet-other", "imagewoof"]
EASY = ["imagenet-o", "places365", "dtd"]
PAPER_POOLINGS = {  # in Table 2
    ("ResNet", "slof"): "crow",
    ("ResNet", "slof_d"): "gmp",
    ("EfficientNet", "slof"): "gap",
    ("EfficientNet", "slof_d"): "gap+gmp",
}
MAX_LOSS = 0.02  # about the most that the paper's own last-layer methods lose on ImageNet-O and Places365


def get_family(backbone: str) -> str:
    """Return the paper's network that a backbone stands for."""
    return {"resnet": "ResNet", "effici": "EfficientNet"}.get(backbone[:6], backbone)


def select_table_2_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of sLOF and sLOF_D under the poolings that the paper reports."""
    keys = zip(results.backbone.map(get_family), results.method, strict=True)
    return results[results.pooling == [PAPER_POOLINGS.get(key) for key in keys]]


def judge_results(results: pd.DataFrame) -> list[Verdict]:
    testable = (
        {"ResNet", "EfficientNet"} <= set(results.backbone.map(get_family))
        and results.known.isin(["imagenette", "imagenet:0-49"]).all()
        and results.unknown.isin(HARD).any()
        and results.unknown.isin(EASY).any()
        and results.pooling.nunique() == 7
    )
    needs = "a ResNet and an EfficientNet, every pooling, and the photographs of `study` or `paper`"
    return judge_claims(CLAIMS, results, testable, needs)


def _decide_outcome(results: pd.DataFrame, conditions: pd.Series) -> Outcome:
    """Imagenette is a stand-in, with a fifth of the paper's known classes: it cannot refute a claim."""
    return judge_conditions(*conditions, at_paper_scale=bool((results.known != "imagenette").all()))


def check_hard_pairs(results: pd.DataFrame) -> Finding:
    resnet = results[results.backbone.map(get_family) == "ResNet"]
    rows = resnet.query("method == 'lof' and tuned_on == 'target' and unknown in @HARD")
    leads = format_list(
        f"{format_lead(each)} on `{name}`" for name, each in rows.groupby("unknown", sort=False)
    )
    evidence = f"LOF's lead over Lee et al., with its 95% interval, is {leads}."
    if (rows.known == "imagenette").all():
        evidence += (
            " This is weak evidence against the paper: its lead is only 0.005, with a ResNet-101, on classes that the"
            " network had never seen. Our network was pretrained on the unknown classes."
        )
    return _decide_outcome(results, rows.lead_low > 0), evidence


def check_easy_pairs(results: pd.DataFrame) -> Finding:
    rows = results.query("tuned_on == 'target' and unknown in @EASY")
    worst = rows.groupby("method").lead.min()[LOFS]
    lee = rows.query("method == 'mahalanobis'").auroc.min()
    leads = format_list(f"{value:+z.3f} for {NAMES[method]}" for method, value in worst.items())
    evidence = f"Lee et al. score {lee:.3f} or more. The worst lead over them is {leads}."
    return _decide_outcome(results, worst > -MATCH), evidence


def check_last_layer(results: pd.DataFrame) -> Finding:
    rows = select_table_2_rows(results).query("unknown in @EASY")
    worst = rows.groupby([rows.backbone.map(get_family), "method", "pooling"], sort=False).lead.min()
    leads = format_list(
        f"{value:+z.3f} for s{NAMES[method[1:]]} on the {network} ({pooling})"
        for (network, method, pooling), value in worst.items()
    )
    return _decide_outcome(
        results, worst > -MAX_LOSS
    ), f"The lead over the tuned ensemble of Lee et al. is {leads}."


def check_pooling_effect(results: pd.DataFrame) -> Finding:
    rows = results.query("method in ['slof', 'slof_d']")
    by_pooling = rows.pivot_table("auroc", ["backbone", "method", "unknown"], "pooling")
    span = (by_pooling.max(axis=1) - by_pooling.min(axis=1)).groupby(["backbone", "method"]).max()
    evidence = (
        f"On the unknown set where it matters most, the best and the worst pooling are {span.min():.3f} to "
        f"{span.max():.3f} apart in AUROC, depending on the network and the scorer."
    )
    return _decide_outcome(results, span > MAX_LOSS), evidence


CLAIMS = [
    Claim(
        "L3 on photographs",
        "With a ResNet, LOF beats Lee et al. on unknown classes from ImageNet.",
        "tuned on the target, the paired interval of its lead lies above 0 on each such set; in part if on one.",
        check_hard_pairs,
    ),
    Claim(
        "L4 on photographs",
        "LOF and LOF_D match Lee et al. on easy pairs.",
        f"tuned on the target, each trails by less than {MATCH} in AUROC with both networks; in part if one does.",
        check_easy_pairs,
    ),
    Claim(
        "L6",
        "On easy pairs the last layer is enough.",
        f"under the paper's poolings, sLOF and sLOF_D trail by less than {MAX_LOSS} with both networks, which is about "
        "the most that they do on the paper's ImageNet-O and Places365; in part if some of the four do.",
        check_last_layer,
    ),
    Claim(
        "L10",
        "Last-layer results depend on the pooling.",
        f"for sLOF and sLOF_D with each network, the poolings span more than {MAX_LOSS} on some unknown set; in part "
        "if for some of the four.",
        check_pooling_effect,
    ),
]


def pivot_by_pooling(results: pd.DataFrame) -> pd.DataFrame:
    """Return the last layer's mean AUROC, with a row for each pooling and a column for each scorer."""
    rows = results[results.method.isin(list(SINGLE_LAYER))]
    return rows.pivot_table("auroc", "pooling", "method", sort=False)


def _compute_tuned_auroc(results: pd.DataFrame, method: str) -> float:
    return results.auroc[(results.method == method) & (results.tuned_on == "target")].mean()


def _compute_lof_lead(results: pd.DataFrame) -> float:
    return _compute_tuned_auroc(results, "lof") - _compute_tuned_auroc(results, "mahalanobis")


def summarise_chapter(results: pd.DataFrame) -> str:
    by_pooling, ensemble = pivot_by_pooling(results), _compute_tuned_auroc(results, "mahalanobis")
    pooling = "gap" if "gap" in by_pooling.index else by_pooling.index[0]
    auroc = by_pooling.loc[pooling]
    if auroc.smahalanobis_normalised >= ensemble:
        text = "One layer is enough here, with the Mahalanobis distance on features scaled to length 1."
    elif auroc.max() >= ensemble:
        text = f"One layer is enough here, with {SINGLE_LAYER[auroc.idxmax()]}."
    else:
        text = "The last layer alone does not match the tuned ensemble here."
    text += f""" With {pooling.replace("gap", "average")} pooling, normalised Mahalanobis has a mean AUROC of
        **{auroc.smahalanobis_normalised:.3f}** and the paper's sLOF {auroc.slof:.3f}; the tuned ensemble of
        Lee et al. has {ensemble:.3f}."""
    if results.auroc[results.method == "energy"].mean() > auroc.max():
        text += " The classifier's own logits do better still."
    if (results.known == "imagenette").all() and (results.unknown == "imagewoof").any():
        text += " Every method here uses networks that were pretrained on many of the unknown classes."
    return f"**Our answer.** {text} {format_provenance(results)}"


def describe_ensembles(results: pd.DataFrame) -> str:
    lead = _compute_lof_lead(results)
    word = "Yes" if lead >= MATCH else "No" if lead <= -MATCH else "They are level"
    leads = [
        f"{_compute_lof_lead(rows):+z.3f} on `{backbone}`"
        for backbone, rows in results.groupby("backbone", sort=False)
    ]
    return (
        f"{word}: tuned on the target, LOF's mean AUROC is {abs(lead):.3f} {'above' if lead > 0 else 'below'} that of "
        "the Mahalanobis ensemble of Lee et al."
    ) + f" Its lead is {format_list(leads)}." * (len(leads) > 1)


def describe_simple_methods(results: pd.DataFrame) -> str:
    if (rows := select_table_2_rows(results)).empty:
        return "Not tested: that needs a ResNet or an EfficientNet, with the paper's poolings."
    close_count = (rows.lead > -MAX_LOSS).sum()
    word = "Yes" if close_count == len(rows) else "Mostly" if 2 * close_count > len(rows) else "Not reliably"
    return (
        f"{word}: under the paper's poolings, sLOF and sLOF_D trail the tuned ensemble by less than {MAX_LOSS} in "
        f"{close_count} of {len(rows)} cases."
    )


def describe_poolings(results: pd.DataFrame) -> str:
    if len(auroc := pivot_by_pooling(results)) < 2:
        return "Not tested: that needs several `poolings`."
    best, span = auroc.idxmax(), auroc.max() - auroc.min()
    choices = [
        f"{pooling} for {format_list(_describe_scorer(method) for method in methods.index)}"
        for pooling, methods in best.groupby(best, sort=False)
    ]
    opening = "It depends on the scorer" if len(choices) > 1 else "One serves every scorer"
    return (
        f"{opening}. On average the best is {'; '.join(choices)}. The choice matters least for "
        f"{_describe_scorer(span.idxmin())}."
    )


def _describe_scorer(method: str) -> str:
    return SINGLE_LAYER[method].replace("Mahalanobis, normalised", "normalised Mahalanobis")


def describe_depth(layers: pd.DataFrame) -> str:
    rows = layers[(layers.method == "slof") & (layers.pooling == layers.pooling.iloc[0])]
    offset = rows.layer - rows.groupby("job").layer.transform("max")
    auroc = rows.assign(offset=offset).pivot_table("auroc", "unknown", "offset")
    is_close = auroc[0] - auroc[-1] < MAX_LOSS
    names = format_list(f"`{name}`" for name in auroc.index[is_close])
    opening = "Yes" if is_close.all() else f"Only against {names}" if is_close.any() else "No"
    return (
        f"{opening}. With sLOF and {rows.pooling.iloc[0]}, going back one layer changes the AUROC by "
        f"{(auroc[-1] - auroc[0]).min():+z.2f} at worst, against `{(auroc[-1] - auroc[0]).idxmin()}`."
    )
