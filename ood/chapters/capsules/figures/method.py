"""Pictures of the task, of routing and of the generative network, from the live cells of `capsule_transfer`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ood import plots
from ood.chapters.capsules.labels import COLOURS
from ood.data.overlap import MAX_SHIFT, OFFSET, Placement, plan

PLACEMENTS: dict[Placement, str] = {
    "nested": "the authors' low-data sets",
    "cornered": "the authors' full set",
    "matched": "our matched sets",
}
MEMO_LAYERS = {  # each part's boxes, separated by bars
    "encoder": "image\n1×36×36|conv 9×9\n128×28×28|conv 9×9\n256×20×20|conv 9×9, stride 2\n1,152 capsules|"
    "routing\n10×16",
    "image decoder": "one capsule\n1×10×16|two conv 3×3\n128×6×12|dense\n2,304|dense\n1,024|dense\n36×36",
    "memo decoder": "each capsule\nin turn, 160|dense\n512|dense\n1,024|dense\n36×36|ten memos\n10×36×36",
    "memo encoder": "memos × image,\nand the image|three conv, as\nin the encoder|dense 1,024\ndropout 0.5|"
    "dense\n160|no routing\n10×16",
}
MEMO_PARTS: dict[str, tuple[float, float]] = {"image": (0, 1), "encoder": (1.3, 1), "image decoder": (2.0, 0)}
MEMO_PARTS |= {"memo decoder": (2.0, 2), "memo encoder": (3.8, 2)}
MEMO_INPUTS = {"encoder": "image", "image decoder": "encoder", "memo decoder": "encoder"}
MEMO_INPUTS |= {"memo encoder": "memo decoder"}
MEMO_LOSSES = {  # by part: the position, the text and the colour of its optimiser
    "encoder": ((0.6, 0), "margin loss", "#DDDDDD"),
    "image decoder": ((4.0, 0), "reconstruction\nloss, two\ntrue digits", "#DDDDDD"),
    "memo decoder": ((2.0, 3.1), "reconstruction loss,\ntwo best memos", "#BFE8D9"),
    "memo encoder": ((3.8, 3.1), "margin loss", "#BFE8D9"),
}


def format_pairs(labels: Tensor) -> list[str]:
    return [f"{first} and {second}" for first, second in labels.tolist()]


def show_task(by_shift: tuple[Tensor, Tensor], low_data: tuple[Tensor, Tensor]) -> None:
    """Show two rows of images. Each argument is the images and labels that `render` returns."""
    figure, axes = plots.create_panels(2, len(by_shift[0]), height=2.9)
    for row, (x, labels), name in zip(
        axes.reshape(2, -1), (by_shift, low_data), ("full", "ld-1"), strict=True
    ):
        plots.plot_images(row, x[:, 0].numpy(), format_pairs(labels), name)
    plots.show(
        figure,
        """**The task** (the paper's Figures 1 and 2). The full set has shifts of 0, 2, 4, 6 and 8 pixels. In the
        low-data set ld-1, every 6 is the same 6. *Live, on the embedded digits.*""",
        alt="Two rows of images, each of two overlapping digits. All in the second row contain the same 6.",
    )


def show_placements() -> None:
    figure, axes = plots.create_panels(1, 3, height=2.8, sharey=True)
    for ax, (placement, title) in zip(axes, PLACEMENTS.items(), strict=True):
        offsets = plan(np.arange(10), 20_000, seed=0, placement=placement)[..., OFFSET].numpy()
        positions, counts = np.unique(offsets, axis=0, return_counts=True)
        ax.scatter(*positions.T, s=counts / 12, color=plots.UNKNOWN, linewidths=0)
        limits, ticks = (-0.8, MAX_SHIFT + 0.8), range(0, MAX_SHIFT + 1, 2)
        ax.set(
            title=title, xlabel="first digit's offset", xlim=limits, ylim=limits, xticks=ticks, yticks=ticks
        )
    axes[0].set_ylabel("second digit's offset")
    plots.show(
        figure,
        """**Where the two digits lie in a training image,** in pixels from the top left corner. A dot's area is its
        frequency. The authors' tests follow the first panel's rule, with smaller limits too. So they have many images
        with neither digit in the corner, and their full set has none. *Live.*""",
        alt="Three grids of dots. The outer two fill a triangle, and the middle one only its left edge.",
    )


def show_squash_and_loss(
    squash: Callable[[Tensor], Tensor], loss: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Plot the notebook's own `squash(s)` and `loss(lengths, targets)`."""
    figure, (left, right) = plots.create_panels(1, 2, height=2.7)
    lengths = torch.linspace(0, 1, 101)[:, None]
    left.plot(4 * lengths.numpy(), squash(4 * lengths).numpy(), color=COLOURS["capsnet"])
    left.set(title="squash", xlabel="length before", ylabel="length after", ylim=(0, 1))
    for target, label, colour in ((1.0, "digit present", plots.KNOWN), (0.0, "digit absent", plots.UNKNOWN)):
        values = [loss(length[None], torch.tensor([[target]])).item() for length in lengths]
        right.plot(lengths.numpy(), values, color=colour, label=label)
    right.set(title="margin loss", xlabel="length", ylabel="loss", xticks=[0.1, 0.5, 0.9])
    right.legend()
    plots.show(
        figure,
        """**A length as a score.** The squash keeps it below 1. The margin loss is exactly zero once a length is past
        its margin, so an absent digit is pushed down to 0.1 and no further. *Live.*""",
        alt="An S-shaped curve that rises from 0 towards 1, and two parabolas that reach zero at 0.1 and at 0.9.",
    )


def show_agreement(votes: Tensor, history: list[tuple[Tensor, Tensor]]) -> None:
    """Plot 1 x 2 x I x 2 `votes`, and the couplings and outputs of each iteration in `history`."""
    figure, axes = plots.create_panels(1, len(history), height=3.2, sharey=True)
    for iteration, (ax, (couplings, outputs)) in enumerate(zip(axes, history, strict=True), 1):
        for index, (name, colour) in enumerate({"A": COLOURS["capsnet"], "B": "#E69F00"}.items()):
            sizes = 130 * couplings[0, index].numpy()
            ax.scatter(
                *votes[0, index].numpy().T, s=sizes, color=colour, alpha=0.6, label=f"votes for {name}", lw=0
            )
            arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", outputs[0, index].tolist(), (0, 0), arrowprops=arrow)
        ax.set(title=f"iteration {iteration}", xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
        ax.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1], xlabel="first dimension")
    axes[0].set_ylabel("second dimension")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    plots.show(
        figure,
        """**Routing by agreement, in two dimensions.** Each input has a vote for A and a vote for B, whose areas are
        its couplings. Arrows are the outputs. The votes for A agree, so the couplings move to A, and B shrinks.
        *Live.*""",
        alt="Three plots. A tight cluster of blue dots and its arrow grow, while scattered orange dots shrink.",
    )


def show_couplings(x: Tensor, labels: Tensor, u: Tensor, history: list[tuple[Tensor, Tensor]]) -> None:
    """Plot the couplings of the image in `x` whose two true capsules are longest."""
    index = torch.linalg.vector_norm(history[-1][1], dim=2).gather(1, labels).amin(1).argmax()
    longest = torch.linalg.vector_norm(u[index], dim=0).argsort(descending=True)[:50]
    figure, (left, right) = plots.create_panels(1, 2, height=2.5)
    left.get_gridspec().set_width_ratios([1, 2.6])
    plots.plot_images([left], x[index].numpy(), format_pairs(labels[index, None]))
    for digit, couplings in enumerate(history[-1][0][index][:, longest].numpy()):
        colour = COLOURS["capsnet"] if digit in labels[index] else "grey"
        right.plot(digit + np.linspace(-0.3, 0.3, len(couplings)), couplings, ".", markersize=3, color=colour)
    right.axhline(0.1, color="grey", linestyle=":", linewidth=1)
    right.set(xticks=range(10), xlabel="digit capsule", ylabel="final coupling", ylim=(0, None))
    plots.show(
        figure,
        """**Routing in the trained network,** for its clearest test image. Each dot is the coupling of one of the 50
        longest primary capsules. All start at a tenth, the dotted line. The digits in the image are blue. *Live.*""",
        alt="An image of two digits, and a plot in which the couplings to those two digits are above the others.",
    )


def show_memos(x: Tensor, labels: Tensor, memos: Tensor) -> None:
    """Show each image of `x` beside its ten `memos`."""
    figure, axes = plots.create_panels(len(x), 11, height=0.8 * len(x) + 0.2)
    for index, row in enumerate(axes.reshape(len(x), 11)):
        titles = [] if index else ["input", *"0123456789"]
        plots.plot_images(
            row, torch.cat([x[index], memos[index]]).numpy(), titles, format_pairs(labels)[index]
        )
    plots.show(
        figure,
        """**Each digit capsule, decoded alone,** for the first test images. The capsules of the digits that are present
        draw them apart. Most others are faint, and some draw a plausible misreading. *Live.*""",
        alt="Images of two overlapping digits, each followed by ten drawings, one from each digit capsule.",
    )


def show_memo_layers() -> None:
    figure, axes = plots.create_panels(1, len(MEMO_LAYERS), height=3.7)
    for ax, (name, layers) in zip(axes, MEMO_LAYERS.items(), strict=True):
        plots.plot_steps(ax, name, layers.split("|"), row_count=5)
    plots.show(
        figure,
        "**Memo's four parts at the paper's width,** each read from the top down (its Figures 6 to 9).",
        alt="Four flow charts that give the layers and shapes of the two encoders and the two decoders.",
    )


def show_memo_losses() -> None:
    figure, (ax,) = plots.create_panels(height=2.7)
    arrows = [(MEMO_PARTS[source], MEMO_PARTS[name]) for name, source in MEMO_INPUTS.items()]
    arrows += [(MEMO_PARTS[name], position) for name, (position, *_) in MEMO_LOSSES.items()]
    for start, end in np.array(arrows):
        ax.plot(*np.transpose([start, end]), color="grey", linewidth=1)
        ax.annotate("", (start + end) / 2, start, arrowprops={"arrowstyle": "-|>", "color": "grey"})
    for name, position in MEMO_PARTS.items():
        plots.draw_text_box(ax, *position, name)
    for position, text, colour in MEMO_LOSSES.values():
        plots.draw_text_box(ax, *position, text, colour)
    ax.set(xlim=(-0.4, 4.6), ylim=(3.6, -0.6))
    ax.axis("off")
    plots.show(
        figure,
        """**The whole of memo** (the paper's Figure 10). One Adam minimises the two grey losses, and another the two
        green ones. Both update the encoder.""",
        alt="A flow chart from the image through the encoder to two decoders and the memo encoder, with four losses.",
    )
