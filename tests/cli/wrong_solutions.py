"""Plausible wrong solutions, by assignment and function: (reference code, its replacement, the visible diagnosis).

An empty diagnosis means that a visible check must fail without naming a cause.
"""

MANHATTAN = "the distance is the sum of absolute differences"
FIT_WEIGHTS = "fit_weights(known[:n_tune], unknown[:n_tune])"

WRONG_SOLUTIONS = {
    "ood1_metrics": {
        "auroc": [
            (" + tied.mean() / 2", "", "a tie counts as 0"),
            ("tied.mean() / 2", "tied.mean()", "a tie counts as 1"),
            ("None] > known", "None] < known", "the known image must score higher"),
            ("tied.mean() / 2", "tied.any(1).sum() / tied.size / 2", ""),
        ],
        "average_precision": [
            ("(known >=", "(known >", "a known image at the threshold is not flagged"),
            (
                "unknown[:, None]",
                "np.unique(unknown)[:, None]",
                "equal unknown scores give only one precision",
            ),
            (
                "(unknown >= unknown[:, None]).sum(1)",
                "1 + (-unknown).argsort().argsort()",
                "equal unknown scores are flagged one at a time",
            ),
            ("caught + false_alarms", "len(unknown)", ""),
        ],
        "p_values": [
            (
                "(1 + (held_out >= scores[:, None]).sum(1)) / (len(held_out) + 1)",
                "(held_out >= scores[:, None]).mean(1)",
                "the new score itself is not counted",
            ),
            (">=", ">", "an equal held-out score is not counted"),
            (
                "(held_out >= scores[:, None]).sum(1)",
                "len(held_out) - held_out.searchsorted(scores)",
                "held_out is assumed to be sorted",
            ),
        ],
        "hybrid": [
            ("held_out.std(0)", "scores.std(0)", "the standard deviations come from scores"),
            ("std(0)", "std(0, ddof=1)", "the variance divides by n - 1"),
            ("(scores /", "((scores - held_out.mean(0)) /", "the mean is subtracted"),
            (".sum(1)", "[:, :2].sum(1)", "only two columns are added"),
            ("std(0)", "var(0)", ""),
        ],
    },
    "ood2_dimensions": {
        "covariance": [
            ("centred / n", "centred / (n - 1)", "the sum is divided by n - 1"),
            (" - points.mean(0)", "", "the mean is not subtracted"),
            ("np.trace(sample) / d * ", "", "the identity is not scaled by tr S / d"),
            ("centred.T @ centred / n", "np.diag(points.var(0))", "only the diagonal of S is kept"),
            ("(sample) / d", "(sample) / n", "the trace is divided by n, not d"),
        ],
        "mahalanobis": [
            ("np.sqrt", "", "the square root is left out"),
            ("np.linalg.solve", "np.matmul", "sigma is not inverted"),
            ("new - mean", "new", "the mean is ignored"),
            ("solve(sigma", "solve(np.diag(np.diag(sigma))", "only the diagonal of sigma is used"),
        ],
        "nearest": [
            (
                "cdist(new, points).argsort(1)",
                "np.sort(cdist(new, points))",
                "distances are returned, not indices",
            ),
            (
                "cdist(new, points).argsort(1)[:, :k]",
                "np.sort(cdist(new, points).argsort(1)[:, :k])",
                "the indices are in ascending order",
            ),
            ("cdist(new, points)", "abs(new[:, None] - points).sum(2)", MANHATTAN),
        ],
        "lof": [
            ("radius[neighbours]", "0", "a reach is the plain distance"),
            ("k + 1)[:, 1:]", "k)", "a training point is its own neighbour"),
            ("1 / reach.mean(1)", "(1 / reach).mean(1)", "the density is the mean of 1 / reach"),
            ("own)[:, -1]", "own).mean(1)", "the radius is the mean of k distances"),
            ("axis=2", "1, axis=2", "a reach sums absolute differences"),
        ],
    },
    "ood3_layers": {
        "pool": [
            (".mean", ".sum", "the positions are summed, not averaged"),
            (" ** (1 / p)", "", "the root is left out"),
            (
                "(maps**p).mean((2, 3)) ** (1 / p)",
                "((maps**p) ** (1 / p)).mean((2, 3))",
                "the root is taken before the mean",
            ),
            (
                "(maps**p).mean((2, 3))",
                "((maps**p).sum((2, 3)) / maps.shape[2] ** 2)",
                "the map is assumed to be H × H",
            ),
        ],
        "knn": [
            ("k - 1]", "k]", "k counts from 0"),
            ("[:, k]", "[:, k - 1]", "each point is its own nearest neighbour"),
            ("[:, k]", "[:, 1 : k + 1].mean(1)", "the k distances are averaged"),
            ("cdist(new, points)", "abs(new[:, None] - points).sum(2)", MANHATTAN),
            ("[:, k - 1]", "[:, :k].mean(1)", ""),
        ],
        "fit_weights": [
            (">= len(known)", "< len(known)", "the known rows have the label 1"),
            ("known.std(0)", "np.vstack([known, unknown]).std(0)", "all rows give the standard deviation"),
            ("[0] / scale", "[0]", "the coefficients are not converted"),
            ("[0] / scale", "[0] * scale", "the coefficients are multiplied by the standard deviation"),
            (
                "Regression()",
                "Regression(class_weight='balanced')",
                "the classes are reweighted to equal size",
            ),
            (">= len(known)", ">= len(rows) // 2", ""),
            ("coef_[0]", "coef_", ""),
        ],
        "ensemble": [
            (
                FIT_WEIGHTS,
                "fit_weights(known, unknown)",
                "the weights are fitted on all rows, which is a leak",
            ),
            (FIT_WEIGHTS, "np.ones(known.shape[1])", "the layers are added without weights"),
            (
                "return known[n_tune:] @ weights, unknown",
                "return unknown[n_tune:] @ weights, known",
                "the unknown scores come first",
            ),
            ("[:n_tune]", "[-n_tune:]", ""),
            ("[n_tune:]", "", ""),
        ],
    },
    "ood4_capsules": {
        "squash": [
            (", dim=-1, keepdim=True", "", "all vectors share one length"),
            ("s * length /", "s /", "the new length is ‖s‖ / (1 + ‖s‖²)"),
            ("dim=-1", "dim=1", "the length is taken along axis 1, not the last"),
            ("s * length /", "s / length * length**2 /", "you divide by a length of 0"),
            ("torch.linalg.vector_norm(s, dim=-1, keepdim=True)", "s.square().sum(-1, True).sqrt()", ""),
        ],
        "route": [
            ("softmax(1)", "softmax(2)", "the softmax is over the inputs"),
            ("logits = logits + ", "", "b never changes"),
            ("logits + ", "", "the agreement replaces b, and is not added to it"),
            (".sum(3)", ".sum(3).mean(0)", "the agreement is averaged over the images"),
            (".sum(3)", ".mean(3)", ""),
            ("return v", "return v.detach()", ""),
        ],
        "margin_loss": [
            (".sum(1).mean()", ".mean()", "the digits are averaged, not summed"),
            ("too_long / 2", "too_long", "the factor of a half is left out"),
            (".relu()", "", "a length past its margin still costs"),
            (".mean()", ".sum() / labels.shape[1]", ""),
        ],
        "steps_to_recover": [
            ("return step", "return index", "the index is returned, not the step"),
            (">=", ">", "the accuracy must exceed its first value"),
            (
                "min(accuracies[index:]) >= accuracies[0]",
                "accuracies[index] >= accuracies[0] > min(accuracies[: index + 1])",
                "a second fall is ignored",
            ),
            ('float("inf")', "steps[-1]", ""),
        ],
    },
    "ood5_patches": {
        "extract_patches": [
            (" - patches.mean(3, keepdims=True)", "", "no mean is subtracted"),
            ("windows.reshape", "windows.mT.reshape", "a window is flattened column by column"),
            ("::stride, ::stride", "::stride", ""),
            ("patches.mean(3, keepdims=True)", "images.mean((1, 2))[:, None, None, None]", ""),
        ],
        "compute_anomaly_maps": [
            ("), bank)", "), bank, 'sqeuclidean')", "the distance is squared"),
            (".min(1)", ".mean(1)", "the distances to all rows are averaged"),
            ("), bank)", "), bank, 'cityblock')", ""),
        ],
        "score_maps": [
            ("-top_count:", ":top_count", "the smallest values are taken"),
            (".mean(1)", ".sum(1)", "the values are summed"),
            ("-top_count:].mean(1)", "-top_count]", "only the last of the largest values is used"),
            ("maps.reshape(len(maps), -1)", "maps.max(2)", ""),
        ],
        "calibrate_threshold": [
            ("int(rate * (len(scores) + 1))", "int(np.ceil(rate * (len(scores) + 1)))", "m is rounded up"),
            ("[-rank]", "[rank - 1]", "the m-th smallest score is taken"),
            ("(len(scores) + 1)", "len(scores)", "m comes from n, not n + 1"),
            (
                "np.sort(scores)[-rank]",
                "np.quantile(scores, 1 - rate)",
                "the threshold is an interpolated quantile",
            ),
            (" if rank else np.inf", "", "m = 0 is used as an index from the end"),
            ("int(", "round(", ""),
        ],
        "fit_detector": [
            (
                "maps(patches[-calibration_count:]",
                "maps(patches[:-calibration_count]",
                "the bank's own images set the threshold",
            ),
            (
                "score_maps(maps, top_count)",
                "maps.ravel()",
                "the patches' scores set the threshold, not the images'",
            ),
            ("(maps, top_count)", "(maps, 1)", "top_count is taken to be 1"),
            ("patches[:-calibration_count]", "patches", ""),
        ],
    },
}
