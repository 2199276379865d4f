"""The README's picture of memory over time."""

import hashlib

from results import ROOT, Run

FILE = ROOT / "docs" / "memory.svg"
LINES = {
    "native": ("torch", "#8a8a8a"),
    "expandable": ("torch, expandable segments", "#d9822b"),
    "pinhold": ("pinhold", "#1f6fb2"),
}


def description(run: Run) -> str:
    """It ties the file to its data, since another matplotlib draws other bytes."""
    return f"Drawn from the run whose SHA-256 is {hashlib.sha256(repr(run).encode()).hexdigest()}"


def draw(run: Run) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    steps, *sizes = zip(*run.rows, strict=True)
    curves = {
        name: [float(size) / 2**30 for size in curve]
        for name, curve in zip(run.columns[1:], sizes, strict=True)
    }
    axes = (figure := Figure((9, 3.4), layout="constrained")).subplots()
    for name, (label, color) in LINES.items():
        peak = max(curves[name])
        axes.step(steps, curves[name], where="mid", color=color, label=f"{label}: {peak:.1f} GiB")
    label = f"live tensors: {max(curves['live']):.1f} GiB"
    axes.fill_between(steps, curves["live"], step="mid", color="#c9dcee", lw=0, label=label)
    gpu = run.hardware.partition(",")[0]
    title = f"Reserved memory, training GPT-2 on ragged batches ({gpu}, torch {run.torch})"
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlabel="step", ylabel="peak in the step (GiB)", xlim=(1, len(steps)), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, title="At the peak", alignment="left")
    # These keep the file small, and the same for the same figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pinhold"}):
        metadata = {"Date": None, "Creator": None, "Description": description(run)}
        figure.savefig(FILE, metadata=metadata)
