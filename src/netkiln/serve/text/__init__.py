"""The back end for checkpoints that take text: language models, encoders and classifiers."""
