"""The .nk file, as docs/saving.md describes it."""
