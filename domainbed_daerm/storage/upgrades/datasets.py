"""Brings added datasets, features files and stored preprocessing up to date."""

from typing import Any

# Version 1 of an added dataset did not say how to read it. These options of a Reading read it as that release did,
# so that its results stay comparable.
_READING_OF_VERSION_1 = {
    "allow_suspect": True,
    "assume_domain_class": True,
    "ignore_split_column": True,
    "keep_number_spellings": True,
    "keep_letter_cases": True,
    "bands_come_first": True,
}
# Those releases read no publisher's config, took no digest of weights, and stored no preprocessing for float arrays.
_PREPROCESSING_BEFORE_VERSION_3 = {"backbone_config": None, "weights_digest": None, "is_for_images": True}


def upgraded_entry(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `catalog.Entry`, from the JSON of an added dataset of any version."""
    fields = {name: value for name, value in stored.items() if name != "version"}
    if stored["version"] == 1:
        fields["classes"] = []
        fields["reading"] = dict(_READING_OF_VERSION_1)
    if stored["version"] <= 2:  # Those releases took vectors on whatever scale they had.
        fields["reading"] = {**fields.get("reading", {}), "keep_scale": True}
    for names in (stored["domains"], stored.get("classes", [])):
        if len({name.casefold() for name in names}) < len(names):  # Earlier releases took such names for different.
            fields["reading"] = {**fields.get("reading", {}), "keep_letter_cases": True}
    return fields


def upgraded_preprocessing(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Preprocessing`, from those that a model or features file of any version holds."""
    # Version 1 did not say. It normalised the colour images of more than 64 pixels, and no others.
    channels, *sides = stored["image"]
    was_normalised = channels == 3 and max(sides) > 64
    return {"normalised": was_normalised, **_PREPROCESSING_BEFORE_VERSION_3, **stored}


def upgraded_features_header(stored: dict[str, Any]) -> dict[str, Any]:
    """The JSON in the `daerm` array of a features file, with every key that it has today."""
    header = {"has_repeats": False, **stored}
    if header["preprocessing"] is not None:
        header["preprocessing"] = upgraded_preprocessing(header["preprocessing"])
    return header
