"""Errors, progress, seeding, devices, ranks, processes and safe unpickling: nothing about learning."""
