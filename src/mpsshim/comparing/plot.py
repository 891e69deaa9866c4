"""Plot the GPU's distance from the CPU over the band of rounding."""

import base64
import importlib.util
import io
from collections.abc import Sequence

from mpsshim.comparing.judge import FLOOR, MARGIN, Point

_LOWEST, _HIGHEST = 1e-9, 10.0  # a logarithmic axis has no zero and no infinity


def as_html(points: Sequence[Point]) -> str:
    """An image that needs no other file; nothing if there is nothing to plot."""
    if not points:
        return ""
    if importlib.util.find_spec("matplotlib") is None:
        return "<p>The plot needs matplotlib, which mpsshim's <code>plot</code> extra installs.</p>"
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def shown(value: float) -> float:
        return min(max(value, _LOWEST), _HIGHEST)

    steps = [point.step for point in points]
    edges, banded = [step - 0.5 for step in steps] + [steps[-1] + 0.5], [*points, points[-1]]
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    band = [shown(point.band) for point in banded]
    axes.fill_between(edges, _LOWEST, band, step="post", color="#c9d7e8", label="rounding alone")
    limit = [shown(max(MARGIN * point.band, FLOOR)) for point in banded]
    axes.step(edges, limit, "--", where="post", color="#777777", label="limit of agreement")
    axes.plot(steps, [shown(p.distance) for p in points], ".-", color="#b3411b", label="the GPU")
    axes.set(yscale="log", ylim=(_LOWEST / 2, 2 * _HIGHEST), xlabel="step")
    axes.set_ylabel("relative distance from the CPU")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=144, facecolor="white")
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<img src="{source}" width="672" alt="The distance of the GPU from the CPU, by step">'
