"""Adapting to sites, scoring them, and the metrics."""
