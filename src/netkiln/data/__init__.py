"""From arrays, frames and lists as users hold them to the arguments of a step. NumPy only."""
