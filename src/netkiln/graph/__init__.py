"""Models: graphs of layers, with their weights."""
