"""Everything that is kept on disk: model files, the pretraining cache, atomic writes."""
