"""The README's figures and the plot, both taken from the tables of docs/benchmarks.md."""

from pages import PAGE, ROOT, cells, replace
from tables import markdown

EFFICIENCY = "live peak over peak reserved (%)"
# By table and pinhold's column, the rows' titles. Those before it are torch's, default first.
HEADLINES = {
    ("pinned", 2): {
        "Qwen2.5-7B weights: pinned over requested": "Pinned over requested, Qwen2.5-7B weights",
        "Qwen2.5-7B weights: time to pin (s)": "Time to pin them (s)",
        "Ragged buffers: peak pinned over peak live": "Peak pinned over peak live, ragged buffers",
        "Allocate and free 4 KiB, 1 thread (ns)": "Pinned: allocate and free 4 KiB (ns)",
        "The same on each of 8 threads (ns)": "The same on each of 8 threads (ns)",
        "Longest launch stall meanwhile (ms)": "Longest launch stall while pinning 4 GiB (ms)",
    },
    ("programs", 1): {
        "`offload_activations`: peak pinned (MiB)": "Peak pinned, offloading activations (MiB)",
    },
    ("device", 3): {
        f"ragged: {EFFICIENCY}": "Device: peak reserved over peak live, GPT-2 on ragged batches",
        f"experts: {EFFICIENCY}": "The same for a mixture of experts",
    },
    ("device-paths", 3): {"Allocate and free 4 KiB (ns)": "Device: allocate and free 4 KiB (ns)"},
    ("symmetric", 1): {
        "Allocate 1 KiB and rendezvous (µs) | 2": (
            "Symmetric, 2 ranks sharing a GPU: allocate and rendezvous (µs)"
        ),
        "GPU memory for 1,000 buffers of 1 KiB, a rank (MiB) | 2": (
            "GPU memory for 1,000 such buffers of 1 KiB (MiB)"
        ),
    },
}
COLUMNS = ["torch", "torch, best setting", "pinhold"]
COUNTS = [
    "Qwen2.5-7B weights: pinned over requested",
    "Ragged buffers: peak pinned over peak live",
    "Ragged buffers: requests that pin memory, of 2,000",
]


def number(text: str) -> float:
    return float(text.replace(",", ""))


def rows() -> list[list[str]]:
    def figures(table: str, row: str, column: int) -> list[str]:
        found = cells(table, row)
        if row.endswith(EFFICIENCY):
            # So that less is better in every row.
            found = [f"{100 / number(each):.2f}" for each in found]
        return [found[0], min(found[:column], key=number), found[column]]

    return [
        [title, *figures(table, row, column)]
        for (table, column), titles in HEADLINES.items()
        for row, title in titles.items()
    ]


def table() -> str:
    return markdown(["Measure", *COLUMNS], rows())


def counts() -> str:
    columns = ["Measure, simulated", "torch", "unrounded", "uncached", "pinhold"]
    return markdown(columns, ([row, *cells("counts", row)] for row in COUNTS))


def plot() -> None:
    """A panel for each, since their units differ. Every axis starts at zero."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((12, 8), layout="constrained")
    panels = figure.subplots(len(rows()) // 2, 2, squeeze=False).T.flat
    for panel, (title, *texts) in zip(panels, rows(), strict=True):
        values = [number(text) for text in texts]
        bars = panel.barh(COLUMNS, values, color=["#bdbdbd", "#858585", "#1f6fb2"])
        panel.bar_label(bars, texts, padding=4)
        panel.set(xticks=[], xlim=(0, 1.15 * max(values)), ylim=(2.5, -0.5))
        panel.set_title(title, loc="left", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    # These keep the file small, and the same for the same figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pinhold"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def publish() -> None:
    replace(ROOT / "README.md", "headlines", table())
    replace(ROOT / "README.md", "counts", counts())
    plot()
