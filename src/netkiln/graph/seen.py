"""The earlier form of `provenance`, until its last users have switched."""

from netkiln.graph.network import network_of


def __getattr__(name):
    method = {"mark": "snapshot"}.get(name, name)
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda model, *more: getattr(network_of(model).provenance, method)(*more)
