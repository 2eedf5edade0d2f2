"""The .nk file, as docs/format.md describes it."""
