"""`transformers` checkpoints to `Graph`, through `torch.export`. No code here names an architecture."""

from pathlib import Path

from netkiln.frontends.checkpoint.decoders import import_decoder
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.ir import Graph


def import_checkpoint(folder: Path) -> Graph:
    from transformers import AutoModelForCausalLM

    return import_decoder(Checkpoint(folder, AutoModelForCausalLM))
