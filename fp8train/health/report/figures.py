"""The page's three plots."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8train.health.report.runs import Run, is_validation
from fp8train.recipes.base import ROLES

try:
    import plotly.graph_objects as go
    from plotly.colors import qualitative
    from plotly.offline import get_plotlyjs as get_plotlyjs
    from plotly.subplots import make_subplots
except ImportError as error:
    raise ImportError(
        'the report needs plotly: install fp8train with its extra, as in pip install ".[report]"'
    ) from error

_MAX_POINTS = 4000  # of one loss curve
_ROW_HEIGHT = 14


class _View(NamedTuple):
    """One figure of `Cell` as a heat map. In every view, bright is bad."""

    label: str
    field: str
    low: float
    high: float
    format: str
    colors: str = "Viridis"


_VIEWS = (
    _View("Signal to noise, dB", "snr_db", 5, 35, ".1f", "Viridis_r"),
    _View("Flushed to zero", "flushed", 0, 0.5, ".2~%"),
    _View("Clipped", "clipped", 0, 0.01, ".3~%"),
    _View("Recast by the guard", "recast_rate", 0, 1, ".1~%"),
)


def _text(name: str) -> str:
    """Plotly reads tags and links in its labels, and decodes entities."""
    return html.escape(name, quote=False) or "(the model)"


def _style(figure: go.Figure, height: int, top: int) -> go.Figure:
    margin = {"l": 10, "r": 10, "t": top, "b": 10}
    axes = {"gridcolor": "#e6eaef", "zeroline": False, "automargin": True}
    figure.update_xaxes(axes).update_yaxes(axes)
    return figure.update_layout(plot_bgcolor="white", height=height, margin=margin)


def _menu(buttons: list[dict[str, Any]], **options: Any) -> list[dict[str, Any]]:
    place = {"x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 30}}
    return [{"buttons": buttons, **place, **options}]


def losses(runs: Sequence[Run]) -> go.Figure:
    figure = go.Figure()
    for index, run in enumerate(runs):
        color = qualitative.D3[index % len(qualitative.D3)]
        for label, curve in run.curves.items():
            steps, values = _thinned(curve)
            dotted = is_validation(label) or len(curve) == 1
            figure.add_scatter(
                x=steps,
                y=values,
                name=f"{_text(run.name)}: {_text(label)}",
                mode="lines+markers" if dotted else "lines",
                line={"color": color, "width": 1.2, "dash": "dot" if dotted else "solid"},
            )
    figure.update_layout(xaxis_title="step", yaxis_title="loss", showlegend=True)
    figure.update_layout(hovermode="x unified", hoverlabel_namelength=-1)
    return _style(figure, height=300, top=24)


def _thinned(curve: dict[int, float]) -> tuple[list[int], list[float | None]]:
    """Of a long curve, the least and the greatest of each stretch, so that every spike stays."""
    steps = sorted(curve)
    if len(steps) > _MAX_POINTS:
        values, kept = np.array([curve[step] for step in steps]), {0, len(steps) - 1}
        for part in np.array_split(np.arange(len(steps)), _MAX_POINTS // 2):
            kept |= {int(part[values[part].argmin()]), int(part[values[part].argmax()])}
        steps = [steps[index] for index in sorted(kept)]
    return steps, [None if math.isnan(curve[step]) else curve[step] for step in steps]


def _series(run: Run, layer: str, operand: str, field: str) -> list[float | None]:
    cells = (run.cells[layer].get((operand, column)) for column in range(len(run.columns)))
    values = (None if cell is None else getattr(cell, field) for cell in cells)
    return [None if value is None else float(f"{value:.4g}") for value in values]


def heat_map(run: Run) -> go.Figure:
    figure = make_subplots(1, 3, shared_yaxes=True, subplot_titles=ROLES, horizontal_spacing=0.02)
    for view in _VIEWS:
        for column, operand in enumerate(ROLES, 1):
            figure.add_heatmap(
                x=run.columns,
                y=[_text(layer) for layer in run.cells],
                z=[_series(run, layer, operand, view.field) for layer in run.cells],
                zmin=view.low,
                zmax=view.high,
                colorscale=view.colors,
                colorbar={"thickness": 12, "tickformat": view.format},
                showscale=column == 1,
                visible=view is _VIEWS[0],
                hoverongaps=False,
                hovertemplate=f"%{{y}}<br>step %{{x}}: %{{z:{view.format}}}<extra></extra>",
                row=1,
                col=column,
            )
    buttons = [
        {
            "label": view.label,
            "method": "restyle",
            "args": [{"visible": [other is view for other in _VIEWS for _ in ROLES]}],
        }
        for view in _VIEWS
    ]
    figure.update_layout(updatemenus=_menu(buttons, type="buttons", direction="right"))
    figure.update_yaxes(type="category", autorange="reversed", tickfont_size=11, showgrid=False)
    figure.update_xaxes(title="step", showgrid=False)
    figure.update_annotations(font_size=13)
    return _style(figure, height=130 + min(max(_ROW_HEIGHT * len(run.cells), 110), 1400), top=66)


def ranges(run: Run) -> go.Figure:
    """One layer at a time, the worst first: its amax within the band that its scales span."""
    band = {"line": {"color": "#9ecae1", "width": 1}, "mode": "lines+markers", "marker_size": 2}
    styles = {
        "smallest": {"name": "smallest non-zero value", **band},
        "largest": {"name": "largest value", "fill": "tonexty", **band},
        "amax": {
            "name": "amax",
            "line_color": "#d62728",
            "mode": "lines+markers",
            "marker_size": 4,
        },
    }
    series = {
        layer: [_series(run, layer, operand, field) for operand in ROLES for field in styles]
        for layer in run.ranking()
    }
    figure = make_subplots(1, 3, subplot_titles=ROLES, horizontal_spacing=0.06)
    shown = iter(next(iter(series.values())))
    for column in (1, 2, 3):
        for field, style in styles.items():
            legend = {"legendgroup": field, "showlegend": column == 1}
            figure.add_scatter(x=run.columns, y=next(shown), row=1, col=column, **legend, **style)
    buttons = [
        {"label": _text(layer), "method": "restyle", "args": [{"y": values}]}
        for layer, values in series.items()
    ]
    figure.update_layout(updatemenus=_menu(buttons), hovermode="x unified")
    figure.update_layout(legend={"traceorder": "reversed"}, hoverlabel_namelength=-1)
    figure.update_yaxes(type="log", exponentformat="power", hoverformat=".3e")
    figure.update_xaxes(title="step")
    figure.update_annotations(font_size=13)
    return _style(figure, height=320, top=66)
