"""The forms in which users bring data: folders, manifests, lists and arrays."""
