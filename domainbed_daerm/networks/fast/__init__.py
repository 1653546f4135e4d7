"""How the setting `fast` runs a backbone."""
