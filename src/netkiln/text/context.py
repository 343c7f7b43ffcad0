"""A decoder's session, with the tokens that it has read."""

import math
from collections.abc import Sequence

import numpy as np

from netkiln.api.model import ArtifactModel
from netkiln.base.dtypes import Array
from netkiln.base.state import PAGE_POSITIONS
from netkiln.formats.kiln import TOKENS, Manifest

PROMPT_PIECE = 512  # the most tokens of a prompt in one call, which bounds its working memory


class Context:
    def __init__(self, model: ArtifactModel) -> None:
        self.model, self.limit = model, model.artifact.manifest.context
        self.tokens = list[int]()
        self.peak = 0  # the most tokens that it has held. Cutting back frees no memory
        self.can_cut_back = all(each.update == "appends" for each in model.artifact.manifest.state)
        self._session = model.session()
        self._is_in_step = True  # with the tokens; Ctrl-C can come between the two

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of its tokens the prompt starts with. The prompt's last is left out, since it gives the logits."""
        most = min(len(self.tokens), len(prompt) - 1)
        if self.tokens[:most] == prompt[:most]:
            return most
        return next((at for at in range(most) if self.tokens[at] != prompt[at]), most)

    def read(self, prompt: Sequence[int]) -> Array:
        """Makes the prompt all that it holds, and gives the last token's logits. It reads only what is new."""
        self.cut_back(self.shared_with(prompt))
        for start in range(len(self.tokens), len(prompt), PROMPT_PIECE):
            logits = self.append(prompt[start : start + PROMPT_PIECE])
        return logits

    def cut_back(self, length: int) -> None:
        """A state that cannot be cut back starts again."""
        if self.can_cut_back:
            self._session.truncate(length)
        elif length < len(self.tokens) or not self._is_in_step:
            length = 0
            self._session.reset()
        del self.tokens[length:]

    def branch(self, length: int) -> "Context":
        """A copy of the first `length` tokens."""
        other = Context(self.model)
        other._session = self._session._copy(length if length < len(self.tokens) else None)
        other.tokens, other.peak = self.tokens[:length], length
        return other

    def append(self, tokens: Sequence[int]) -> Array:
        self._is_in_step = False
        logits: Array = self._session.run({TOKENS: np.array([tokens], np.int64)})["logits"][0, -1]
        self._note(tokens)
        return logits

    @staticmethod
    def append_to_each(contexts: Sequence["Context"], tokens: Sequence[Sequence[int]]) -> list[Array]:
        """In one call, which reads the weights once."""
        if len(contexts) == 1:
            return [contexts[0].append(tokens[0])]
        inputs = [{TOKENS: np.array([each], np.int64)} for each in tokens]
        results = contexts[0].model.step([each._session for each in contexts], inputs)
        for context, own in zip(contexts, tokens, strict=True):
            context._note(own)
        return [each["logits"][0, -1] for each in results]

    def _note(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.peak, self._is_in_step = max(self.peak, len(self.tokens)), True


class CacheSize:
    """The memory of a session's state, by its length."""

    def __init__(self, manifest: Manifest) -> None:
        self._fixed, self._page = 0, manifest.page_bytes
        for each in manifest.state:
            tensor = manifest.by_name[each.input]
            nbytes = tensor.dtype.itemsize * math.prod(size for size in tensor.shape if isinstance(size, int))
            if each.axis is None:
                self._fixed += nbytes
            else:
                self._page += nbytes * PAGE_POSITIONS

    def of(self, tokens: int) -> int:
        return self._fixed + -(-tokens // PAGE_POSITIONS) * self._page

    def tokens_within(self, nbytes: int) -> float:
        if nbytes < self._fixed:
            return 0
        return (nbytes - self._fixed) // self._page * PAGE_POSITIONS if self._page else math.inf
