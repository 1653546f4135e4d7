"""From the inputs of a split to batches on the device."""
