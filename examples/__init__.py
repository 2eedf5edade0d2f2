"""Programs that train netkiln on real data. Run one as `python -m examples.classify_images`."""
