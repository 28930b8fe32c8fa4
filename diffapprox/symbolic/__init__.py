"""Exact mathematics: expectations, the expansion in the step, and the limits."""
