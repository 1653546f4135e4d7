"""The one place that brings what earlier releases stored up to date."""
