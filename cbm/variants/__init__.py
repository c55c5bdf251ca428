"""Heads that differ from the plain ones, a module for each idea."""
