"""Helpers that know nothing of tensors: arguments, forks, memory, signals, files, trees."""
