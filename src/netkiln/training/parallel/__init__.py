"""Data-parallel training: several processes, each with a copy of the trainer."""
