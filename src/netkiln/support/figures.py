"""The figure that plots are drawn on. Importing this needs matplotlib."""

from __future__ import annotations

from matplotlib import pyplot
from matplotlib.figure import Figure


class Plot(Figure):
    """A notebook shows a cell's value, and then pyplot's open figures. This one shows only once."""

    def _repr_mimebundle_(self, **options: object) -> None:
        if "inline" in pyplot.get_backend():
            pyplot.close(self)
