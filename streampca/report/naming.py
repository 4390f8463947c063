"""Write names beside points, without one covering another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streampca.blocks import Matrix
from streampca.report.figure import Spec, literal, numbers

_LONGEST = 24
_LETTER, _LINE = 0.009, 0.028  # as shares of a plot's width and height; a page, which knows its size, places names anew
# Where the middle of a name lies from its point, in halves of its width and height.
_SIDES = {"top center": (0, 1.6), "bottom center": (0, -1.6), "middle right": (1.1, 0), "middle left": (-1.1, 0)}
_SIDES |= {"top right": (1.1, 1.6), "top left": (-1.1, 1.6), "bottom right": (1.1, -1.6), "bottom left": (-1.1, -1.6)}


def names_beside(places: Matrix, names: Sequence[str], colours: Sequence[str], every_point: Matrix) -> Spec:
    """Earlier names come first. One that finds no room is left to the pointer to show."""
    finite = np.vstack([every_point[np.isfinite(every_point).all(axis=1)], [0, 0]])
    shares = (places - finite.min(axis=0)) / np.maximum(np.ptp(finite, axis=0), 1e-300)
    boxes: list[tuple[Matrix, Matrix]] = []
    sides: dict[int, str] = {}
    for index, name in enumerate(names):
        half = np.array([_LETTER * min(len(name), _LONGEST), _LINE]) / 2
        for side, shift in _SIDES.items():
            middle = shares[index] + half * shift
            inside = abs(middle[0] - 0.5) + half[0] < 0.56
            if inside and not any((np.abs(middle - other) < half + size).all() for other, size in boxes):
                boxes.append((middle, half))
                sides[index] = side
                break
    return {
        "type": "scatter",
        "mode": "markers+text",
        "marker": {"size": 9, "opacity": 0},  # keeps each name clear of its point
        "x": numbers(places[list(sides), 0]),
        "y": numbers(places[list(sides), 1]),
        "text": [literal(names[index], _LONGEST) for index in sides],
        "textposition": list(sides.values()),
        "textfont": {"size": 11, "color": [colours[index] for index in sides]},
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }
