"""From run records to selected results, tables and plots."""
