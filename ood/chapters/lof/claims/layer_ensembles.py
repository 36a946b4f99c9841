"""The claims of Szyc et al. (2021) that CIFAR-10 can test (L3 to L9), and the chapter's answer."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd
from scipy.special import ndtri

from ood.chapters.lof.claims.last_layer import MAX_LOSS
from ood.chapters.lof.claims.szyc import LOFS, MATCH, format_lead, read_published_tables
from ood.chapters.lof.networks import (
    STANDARD_EPOCHS,
    STANDARD_WIDTH,
    format_set,
    rank_unknown_sets,
    select_jobs,
    select_main_network,
)
from ood.report import (
    Claim,
    Finding,
    Outcome,
    Verdict,
    format_list,
    format_markdown_table,
    format_provenance,
    format_seed_count,
    judge_claims,
    judge_conditions,
    mark_untested,
)
from ood.sweep.tables import Tables

MAX_VARIATION = 0.01  # of AUROC over k, and of TNR over splits and seeds
COLUMN_NAMES = {
    "mahalanobis_pseudo": "Mahalanobis",
    "lof": "LOF",
    "lof_d": "LOF_D",
    "slof": "sLOF",
    "slof_d": "sLOF_D",
}


class Study(NamedTuple):
    """The input of each check."""

    results: pd.DataFrame  # of the networks with the standard recipe
    tables: Tables  # all tables of those networks
    timing: pd.DataFrame  # of every timed network, since the recipe does not affect the cost
    controls: pd.DataFrame  # the results of the other networks, which a verdict reports but does not judge


def judge_ensembles(tables: Tables) -> list[Verdict]:
    """Judge each claim on the networks with the standard recipe. `tables` come from `label_networks`."""
    results = tables["results"]
    on_task = results[(results.known == "cifar10") & (results.n_tune >= 1000)]
    standard, controls = on_task[on_task.is_standard], on_task[~on_task.is_standard]
    timing = tables["timing"].merge(results.drop_duplicates("job")[["job", "classes", "hardware"]], on="job")
    study = Study(standard, select_jobs(tables, standard.job), timing, controls)
    needs = (
        f"CIFAR-10 against CIFAR-100 and SVHN, 1,000 tuning images of each, and a network of width {STANDARD_WIDTH} "
        f"trained by SGD for {STANDARD_EPOCHS} epochs"
    )
    return judge_claims(CLAIMS, study, {"cifar100", "svhn"} <= set(standard.unknown), needs)


def correct_intervals(rows: pd.DataFrame) -> pd.DataFrame:
    """Widen the rows' normal 95% intervals of `lead`, so that they hold simultaneously (Bonferroni)."""
    margin = (rows.lead_high - rows.lead_low) / 2 * ndtri(0.025 / len(rows)) / ndtri(0.025)
    return rows.assign(lead_low=rows.lead - margin, lead_high=rows.lead + margin)


def _decide_outcome(rows: pd.DataFrame, conditions: Iterable[bool]) -> Outcome:
    has_paper_network = (rows.backbone == "resnet101").any()
    return judge_conditions(*conditions, at_paper_scale=bool(has_paper_network))


def _format_by_network(cells: pd.Series) -> str:
    """Return a Markdown table of `cells`, which is indexed by network and method."""
    table = cells.unstack().reindex(cells.index.unique("network"))
    header = [COLUMN_NAMES[method] for method in table.columns]
    return "\n\n" + format_markdown_table(["Network", *header], table.reset_index().to_numpy().tolist())


def _group_leads(
    rows: pd.DataFrame, unknown: str, methods: list[str], tuned_on: str = "target"
) -> pd.api.typing.DataFrameGroupBy:
    rows = rows[(rows.unknown == unknown) & rows.method.isin(methods) & (rows.tuned_on == tuned_on)]
    return rows.groupby(["network", "method"], sort=False)


def _describe_grid_limit(study: Study, unknown: str) -> str:
    """Return a warning if the baseline's tuning selected the largest epsilon, which may disadvantage it."""
    lee = _group_leads(study.results, unknown, ["mahalanobis"]).epsilon.max()
    networks = lee.index.get_level_values("network")[lee == study.tables["epsilons"].epsilon.max()]
    return (
        f" Their tuning selected the largest ε of its grid on: {'; '.join(networks)}."
        if len(networks)
        else ""
    )


def _describe_failing_controls(study: Study, unknown: str, column: str, threshold: float) -> str:
    """Return a sentence on each control network and method whose `column` is not above `threshold` in every seed."""
    cases = [
        f"{COLUMN_NAMES[rows.method.iloc[0]]} on {rows.network.iloc[0]}, with {format_lead(rows)}"
        for _, rows in _group_leads(study.controls, unknown, LOFS)
        if rows[column].min() <= threshold
    ]
    return f" Among the short controls, which are not judged, the claim fails for {'; '.join(cases)}." * bool(
        cases
    )


def _describe_unperturbed_baseline(study: Study, unknown: str) -> str:
    """Return the smallest lead over Mahalanobis without perturbation, if that ever has the higher AUROC."""
    rows = study.results.query("unknown == @unknown and tuned_on == 'target'")
    aurocs = rows.pivot_table("auroc", "job", "method")
    if (aurocs.mahalanobis_pseudo <= aurocs.mahalanobis).all():
        return ""
    lead = (aurocs[LOFS].min(axis=1) - aurocs.mahalanobis_pseudo).min()
    return (
        f" Their ε can lower the AUROC here; the smallest lead over their ensemble at ε = 0 is {lead:+z.3f}."
    )


def check_hard_pair(study: Study) -> Finding:
    """Test L3."""
    leads = _group_leads(study.results, "cifar100", LOFS)
    evidence = f"The table gives the lead in AUROC over Lee et al.{_describe_grid_limit(study, 'cifar100')}"
    evidence += _describe_unperturbed_baseline(study, "cifar100")
    evidence += _describe_failing_controls(study, "cifar100", "lead_low", 0)
    evidence += _format_by_network(leads.apply(format_lead))
    return _decide_outcome(study.results, leads.lead_low.min() > 0), evidence


def check_easy_pair(study: Study) -> Finding:
    """Test L4."""
    leads = _group_leads(study.results, "svhn", LOFS)
    evidence = f"The table gives the lead in AUROC over Lee et al.{_describe_grid_limit(study, 'svhn')}"
    evidence += f" The smallest lead in any seed is {leads.lead.min().min():+z.4f}."
    if ((leads.lead_low.min() < -MATCH) & (leads.lead_high.max() > -MATCH)).any():
        evidence += f" An interval contains the margin of -{MATCH}, so that case could fall on either side."
    evidence += _describe_failing_controls(study, "svhn", "lead", -MATCH)
    evidence += _format_by_network(leads.apply(format_lead))
    return _decide_outcome(study.results, leads.lead.min() > -MATCH), evidence


def check_perturbation(study: Study) -> Finding:
    """Test L5."""
    trials = study.tables["epsilons"][lambda rows: rows.method.isin(LOFS)].reset_index(drop=True)
    gains = correct_intervals(trials[trials.epsilon > 0])
    groups = gains.groupby(["network", "method"], sort=False)
    best = gains.loc[groups.lead_low.idxmax() if (gains.lead_low > 0).any() else groups.lead.idxmax()]
    selected = trials.epsilon[trials.groupby(["job", "method", "unknown"]).tnr_at_95_tpr.idxmax()]
    evidence = (
        f"The paper's tuning always selected ε = 0; ours does in {(selected == 0).sum()} of {len(selected)} cases. "
        f"Here is the best gain in AUROC from any ε, with its interval corrected for all {len(gains)} comparisons. "
        "A gain inside these intervals cannot be excluded."
    )
    cells = best.groupby(["network", "method"], sort=False).apply(format_lead)
    evidence += _format_by_network(cells)
    return _decide_outcome(study.results, groups.lead_low.max() <= 0), evidence


def check_last_layer(study: Study) -> Finding:
    """Test L6."""
    leads = _group_leads(study.results, "svhn", ["slof", "slof_d"], "none")
    evidence = (
        "The paper calls this pair easy, but tests the last layer only on ImageNet, with selected poolings. "
        "With average pooling, this is its lead in AUROC over the tuned ensemble of Lee et al."
    )
    evidence += _format_by_network(leads.apply(format_lead))
    return _decide_outcome(study.results, leads.lead.min() > -MAX_LOSS), evidence


def check_neighbour_count(study: Study) -> Finding:
    """Test L7."""
    rows = study.tables["neighbours"].query("tuned_on == 'target'")
    by_k = rows.pivot_table("auroc", ["network", "method", "unknown"], "k", sort=False)
    spans = (by_k.max(axis=1) - by_k.min(axis=1)).groupby(["network", "method"], sort=False).max()
    evidence = f"The table gives the largest range of the AUROC from k = {rows.k.min()} to {rows.k.max()}."
    if (by_k[rows.k.max()] > by_k[rows.k.min()]).all():
        evidence += " The largest k always beats the smallest."
    evidence += _format_by_network(spans.map("{:.3f}".format))
    return _decide_outcome(study.results, spans < MAX_VARIATION), evidence


def check_speed(study: Study) -> Finding:
    """Test L8."""
    if study.timing.empty:
        return mark_untested("a timed job")
    times = study.timing.pivot_table("ms_per_image", "job", "method")
    ratios, class_count = times.lof / times.lof_d, int(study.timing.classes.max())
    spread = f" ({ratios.min():.1f} to {ratios.max():.1f} over {len(ratios)} networks)" * (len(ratios) > 1)
    evidence = (
        f"With {class_count} classes, LOF_D is {ratios.median():.1f} times as fast{spread}, on "
        f"{format_list(study.timing.hardware.unique())}. Our search compares every pair, as scikit-learn's does in "
        f"so many dimensions. LOF_D then computes 1/{class_count} of the distances with the same overheads, so on "
        "any network n is the most that it can gain, not the least."
    )
    return judge_conditions(ratios.median() >= class_count, ratios.median() >= class_count / 2), evidence


def check_variation(study: Study) -> Finding:
    """Test L9."""
    splits = study.tables["splits"].query("tuned_on == 'target'")
    over_splits = splits.groupby(["network", "method"], sort=False).tnr_at_95_tpr_std.max()
    rows = study.results.query("tuned_on == 'target'")[lambda rows: rows.method.isin(splits.method)]
    deviations = rows.groupby(["network", "method", "unknown"], sort=False).tnr_at_95_tpr.std().dropna()
    over_seeds = deviations.groupby(["network", "method"], sort=False).max()
    evidence = (
        f"Over {rows.seed.nunique()} seeds, the TNR's standard deviation is {over_seeds.min():.3f} to "
        f"{over_seeds.max():.3f}, depending on the ensemble."
        if len(over_seeds)
        else "A second training seed: not run."
    )
    evidence += (
        " The table gives the TNR's standard deviation over splits, which share most test images. Mahalanobis is "
        "without perturbation in both."
    )
    cells = over_splits.map("{:.3f}".format)
    evidence += _format_by_network(cells)
    return _decide_outcome(study.results, pd.concat([over_splits, over_seeds]) <= MAX_VARIATION), evidence


CLAIMS = [
    Claim(
        "L3",
        "LOF and LOF_D beat Lee et al. on the hard pair, CIFAR-10 against CIFAR-100.",
        "tuned on the target, the paired interval of each one's lead lies above 0 for every network and seed; in "
        "part if for some.",
        check_hard_pair,
    ),
    Claim(
        "L4",
        "LOF and LOF_D at least match Lee et al. on the easy pair, CIFAR-10 against SVHN.",
        f"tuned on the target, each trails by less than {MATCH} in AUROC for every network and seed; in part if "
        "for some.",
        check_easy_pair,
    ),
    Claim(
        "L5",
        "Perturbing the input helps neither LOF nor LOF_D.",
        "on the images that select ε, no gain has a Bonferroni-corrected paired interval above 0, for either method "
        "on any network; in part if that is so for some.",
        check_perturbation,
    ),
    Claim(
        "L6 on CIFAR-10",
        "Against SVHN the last layer is enough.",
        f"sLOF and sLOF_D trail by less than {MAX_LOSS} for every network and seed, which is about the most that "
        "they do on the paper's easy ImageNet pairs; in part if for some.",
        check_last_layer,
    ),
    Claim(
        "L7",
        "The number of neighbours hardly matters.",
        f"the tuned AUROC varies by less than {MAX_VARIATION} with k, for LOF and LOF_D on every network; in part "
        "if for some.",
        check_neighbour_count,
    ),
    Claim(
        "L8",
        "With n classes, LOF_D scores at least n times as fast as LOF.",
        "the median ratio over all timed networks, without the forward pass, is at least n; in part if it "
        "is at least n / 2.",
        check_speed,
    ),
    Claim(
        "L9",
        "Results vary negligibly between splits.",
        f"the paper saw the TNR change by up to {MAX_VARIATION}. Its standard deviation stays within that for each "
        "ensemble and network, over splits and (we add) over any training seeds; in part if for some.",
        check_variation,
    ),
]


def format_answer(tables: Tables) -> str:
    """Return the chapter's answer: its main network's results, and whether other standard networks agree."""
    results = select_main_network(tables)["results"]
    hard, *others = rank_unknown_sets(results)
    aurocs = _select_contenders(results, "auroc")
    lof_d, lee, softmax = aurocs.loc[hard, ["lof_d", "mahalanobis", "max_softmax"]]
    relation = _format_relation(softmax, aurocs.loc[hard].drop("max_softmax").max())
    sentences = [
        f"**Our answer.** On the {'hard ' * bool(others)}unknown set, LOF_D {_format_relation(lof_d, lee)} the "
        "Mahalanobis ensemble, "
        + (
            "but the classifier's own softmax beats both in AUROC"
            if relation == "beats"
            else f"and the classifier's own softmax {relation} the best ensemble"
        )
    ]
    if others:
        easy = aurocs.loc[others[-1]]
        relation = _format_relation(easy.max_softmax, easy.drop("max_softmax").max())
        sentences[0] += (
            f"; on the easy set, tuned LOF_D {_format_relation(easy.lof_d, easy.mahalanobis)} Mahalanobis, and the "
            f"softmax {relation} the best"
        )
    sentences.append(
        f"With {format_set(results.known.iloc[0])} known and {format_set(hard)} unknown, LOF_D has an AUROC of "
        f"**{lof_d:.3f}** and Mahalanobis **{lee:.3f}**, both tuned on examples of that set. The softmax needs none, "
        f"and has **{softmax:.3f}**"
    )
    sentences += _qualify_ranking(results, hard)
    seeds = format_seed_count(results.seed.nunique())
    sentences.append(f"These figures are from one network ({results.network.iloc[0]}; {seeds})")
    published = read_published_tables().query("in_dist == 'CIFAR-10' and unknown == @hard")
    if results.known.iloc[0] == "cifar10" and published.auroc.min() > max(lof_d, lee, softmax):
        sentences[-1] += ", where all three are below the figures that the paper reports for its ResNet-101"
    replications = tables["results"][lambda rows: rows.is_standard & ~rows.job.isin(results.job)]
    for network, rows in replications.groupby("network", sort=False):
        is_same = _rank_contenders(rows, hard) == _rank_contenders(results, hard)
        sentences.append(f"On the {network}, the three rank in {'the same' if is_same else 'another'} order")
    normalised = results.query(
        "method == 'mahalanobis_normalised' and tuned_on == 'target' and unknown == @hard"
    )
    if normalised.auroc.mean() > lof_d > lee:
        sentences.append(
            f"Against {format_set(hard)}, Mahalanobis overtakes LOF_D if its features are scaled to length 1"
        )
    return f"{'. '.join(sentences)}. {format_provenance(results)}"


def _qualify_ranking(results: pd.DataFrame, hard: str) -> list[str]:
    """Return sentences on what changes under another metric, and without tuning on the target."""
    sentences = []
    aurocs, tnrs = (_select_contenders(results, metric).loc[hard] for metric in ("auroc", "tnr_at_95_tpr"))
    if aurocs.max_softmax > aurocs.lof_d and tnrs.max_softmax < tnrs.lof_d:
        energy = results.query("method == 'energy' and unknown == @hard").tnr_at_95_tpr.mean()
        sentences.append(
            "At 5% false alarms, though, tuned LOF_D catches more unknown images than the softmax"
            + ", and the untuned energy score more still" * bool(energy > tnrs.lof_d)
        )
    means = results[results.tuned_on != "target"].pivot_table("auroc", ["unknown", "tuned_on"], "method")
    if (leads := means.lof_d - means.mahalanobis).min() >= MATCH:
        sentences.append(
            "Without tuning on the unknown set itself, LOF_D beats Mahalanobis against every set, by at least "
            f"{leads.min():.3f}"
        )
    return sentences


def _rank_contenders(results: pd.DataFrame, unknown: str) -> list[str]:
    """Return LOF_D, Lee et al. and the softmax, in ascending order of AUROC against `unknown`."""
    aurocs = _select_contenders(results, "auroc").loc[unknown].drop("lof")
    return aurocs.sort_values().index.tolist()


def _select_contenders(results: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the mean of `metric` by unknown set, for the paper's three tuned methods and the softmax."""
    is_tuned = results.method.isin(["mahalanobis", *LOFS]) & (results.tuned_on == "target")
    return results[is_tuned | (results.method == "max_softmax")].pivot_table(metric, "unknown", "method")


def _format_relation(first: float, second: float) -> str:
    if round(first, 3) < round(second, 3):
        return "nearly matches" if second - first < MATCH else "trails"
    return "matches" if first - second < MATCH else "beats"
