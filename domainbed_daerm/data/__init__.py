"""Domains from folders, manifests, arrays and built-ins, and their splits."""
