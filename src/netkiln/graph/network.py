"""A graph bound to a store of weights: what is behind a `Model`."""

from __future__ import annotations

from netkiln.graph.provenance import Provenance


class Network:
    def __init__(self, model):
        self.ports, self.variables, self.predictor = (
            model._ports,
            model._variables,
            model._predictor,
        )
        self.output_types, self.training_outputs = model._output_types, model._training_outputs
        self.provenance = Provenance(model)


def network_of(model):
    return Network(model)
