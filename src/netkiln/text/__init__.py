"""Text in and out: tokenizing, chat templates, sampling, embedding and reranking."""
