"""Compiling, caching, loading and running object code."""
