"""`transformers` checkpoints to `Graph`, through `torch.export`. No code here names an architecture."""

from dataclasses import replace
from pathlib import Path

from netkiln.frontends.checkpoint.attachments import attachments_of, load_tokenizer
from netkiln.frontends.checkpoint.decoders import import_decoder
from netkiln.frontends.checkpoint.encoders import import_encoder
from netkiln.frontends.checkpoint.loading import Checkpoint, quietly
from netkiln.ir import Graph


def import_checkpoint(folder: Path) -> Graph:
    with quietly():
        checkpoint = Checkpoint(folder)
        tokenizer = load_tokenizer(checkpoint)
        is_decoder = checkpoint.task == "generate"
        graph = import_decoder(checkpoint) if is_decoder else import_encoder(checkpoint, tokenizer)
        return graph.with_traits(replace(graph.traits, attachments=attachments_of(checkpoint, tokenizer)))
