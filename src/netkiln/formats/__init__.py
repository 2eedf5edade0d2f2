"""Files: saving, loading and restoring."""
