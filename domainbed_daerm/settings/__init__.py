"""Each setting and option, declared once, and their one validator."""
