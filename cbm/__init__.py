"""Concept bottleneck models: their parts, their training and their metrics."""
