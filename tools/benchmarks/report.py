"""Turns rows into Markdown tables and a chart."""

from pathlib import Path

from benchmarks.timing import Row


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _result(row: Row) -> str:
    missed = row["target"] is not None and row["ratio"] < row["target"]
    share = (
        f", {row['bandwidth_share']:.0%} of {row['bandwidth'] / 1e9:.0f} GB/s" if "bandwidth" in row else ""
    )
    ratio = f"{row['ratio']:.{1 if row['ratio'] >= 3 else 2}f}x"
    return f"{duration(row['ours'])}, {f'**{ratio}**' if missed else ratio} {row['peer']}{share}"


def line(row: Row) -> str:
    if "value" in row:
        return f"{row['case']}: {row['value']:.2f} {row['unit']}"
    return f"{row['case']} [{row['threads']}]: {_result(row)}"


def table(rows: list[Row]) -> str:
    """One line for each case and one column for each thread count. A ratio below its target is bold."""
    figures, races = [row for row in rows if "value" in row], [row for row in rows if "value" not in row]
    if figures and races:
        return f"{table(races)}\n\n{table(figures)}"
    if figures:
        head = ["Case", "Measured", "Limit"]
        body = [
            [r["case"], f"{r['value']:.2f} {r['unit']}", f"{r['limit']:g} {r['unit']}" if r["limit"] else ""]
            for r in rows
        ]
    else:
        counts = sorted({row["threads"] for row in rows})
        head = ["Case", "Target", *(f"{count} thread" + "s" * (count > 1) for count in counts)]
        cells = {(row["case"], row["threads"]): _result(row) for row in rows}
        targets = {row["case"]: row["target"] for row in rows}
        body = [
            [case, f"{target:g}x" if target else "", *(cells.get((case, n), "") for n in counts)]
            for case, target in targets.items()
        ]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [head, ["---"] * len(head), *body])


def chart(rows: list[Row], path: Path) -> None:
    """Native steps at the most threads, as a multiple of the speed of torch.optim's fastest mode."""
    from matplotlib.figure import Figure

    shown = {
        "tiny Adam": "Adam, 1000 small tensors",
        "tiny SGD": "SGD, 1000 small tensors",
        "tiny RMSprop": "RMSprop, 1000 small tensors",
        "sparse Adagrad": "Adagrad, sparse embedding",
        "mlp Adam": "Adam, small MLP",
        "dcgan Adam": "Adam, DCGAN",
        "dcgan RMSprop": "RMSprop, DCGAN",
        "gpt2 AdamW clipped": "AdamW with clipping, GPT-2",
        "gpt2 AdamW": "AdamW, GPT-2",
    }
    threads = max(row["threads"] for row in rows)
    found = {row["case"]: row for row in rows if row["threads"] == threads}
    bars = {label: found[f"{case}, native"] for case, label in shown.items() if f"{case}, native" in found}
    if not bars:
        return
    figure = Figure(figsize=(8, 0.9 + 0.33 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios = [row["ratio"] for row in bars.values()]
    labels = [f"{row['ratio']:.1f}x {row['peer']} ({duration(row['ours'])})" for row in bars.values()]
    axes.bar_label(axes.barh(list(bars), ratios, color="#3b6fb6"), labels, padding=4, fontsize=9)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.35 * max(ratios))
    axes.set_xlabel(f"Speed of opt.step() over torch.optim's fastest mode, {threads} CPU threads")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
