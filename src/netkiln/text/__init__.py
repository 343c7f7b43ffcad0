"""Text in and out of a checkpoint: generating, embedding, reranking and classifying."""

from netkiln.text.model import TextModel, load

__all__ = ["TextModel", "load"]
