"""The replies of a language model, in the forms of OpenAI's chat and completions."""

import json
import secrets
import string
import time
from typing import Any

from netkiln.serve.messages import Response

Document = dict[str, Any]

_CALL_ID_LENGTH = 9  # of letters and digits, as Mistral's templates demand


class Choices:
    """Of one call. A subclass has the form."""

    PREFIX = KIND = CHUNK_KIND = ""

    def __init__(self, model: str, copies: int) -> None:
        self._head = {"id": f"{self.PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._copies = copies
        self._counts = dict.fromkeys(["prompt_tokens", "completion_tokens", "cached_tokens"], 0)
        self._written: dict[int, int] = {}  # characters, by choice

    def whole(self, responses: list[tuple[int, Response]]) -> Document:
        choices = [self._choice(*each, is_chunk=False) for each in sorted(responses, key=lambda each: each[0])]
        return {**self._head, "object": self.KIND, "choices": choices, "usage": self._usage()}

    def chunks(self, number: int, response: Response) -> list[Document]:
        return [self._chunk([self._choice(number, response, is_chunk=True)])]

    def usage_chunk(self) -> Document:
        return {**self._chunk([]), "usage": self._usage()}

    def _chunk(self, choices: list[Document]) -> Document:
        return {**self._head, "object": self.CHUNK_KIND, "choices": choices}

    def _choice(self, number: int, response: Response, is_chunk: bool) -> Document:
        parameters = response.parameters
        if response.final:  # a prompt counts once, however many replies it has
            for name in ["completion_tokens"] if number % self._copies else self._counts:
                self._counts[name] += int(parameters[name])
        text = response.outputs["text_output"].item().decode()
        logprobs = json.loads(str(parameters["logprobs"])) if "logprobs" in parameters else None
        choice = {"index": number, "finish_reason": parameters.get("finish_reason"), "logprobs": None}
        choice |= self._content(number, text, logprobs, response, is_chunk)
        self._written[number] = self._written.get(number, 0) + len(text)
        return choice

    def _content(self, number: int, text: str, logprobs: Any, response: Response, is_chunk: bool) -> Document:
        raise NotImplementedError

    def _usage(self) -> Document:
        prompt, completion, cached = self._counts.values()
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


class Chat(Choices):
    PREFIX, KIND, CHUNK_KIND = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, number: int, response: Response) -> list[Document]:
        """The role and the finish_reason have chunks of their own, as clients expect."""
        empty = {"index": number, "finish_reason": None, "logprobs": None}
        choices = [] if number in self._written else [{**empty, "delta": {"role": "assistant", "content": ""}}]
        choice = self._choice(number, response, is_chunk=True)
        if choice["delta"] or (choice["logprobs"] and choice["logprobs"]["content"]):
            choices.append({**choice, "finish_reason": None})
        if response.final:
            choices.append({**empty, "delta": {}, "finish_reason": choice["finish_reason"]})
        return [self._chunk([each]) for each in choices]

    def _content(self, number: int, text: str, logprobs: Any, response: Response, is_chunk: bool) -> Document:
        content: Document = {} if logprobs is None else {"logprobs": {"content": logprobs, "refusal": None}}
        message: Document = {"content": text} if text or not is_chunk else {}
        if "tool_calls" in response.parameters:
            calls = enumerate(json.loads(str(response.parameters["tool_calls"])))
            message["tool_calls"] = [_tool_call(call) | ({"index": at} if is_chunk else {}) for at, call in calls]
            message["content"] = (text if is_chunk else text.rstrip()) or None
            if response.parameters["finish_reason"] == "stop":
                content["finish_reason"] = "tool_calls"
        return content | ({"delta": message} if is_chunk else {"message": {"role": "assistant", **message}})


class Completion(Choices):
    PREFIX, KIND, CHUNK_KIND = "cmpl", "text_completion", "text_completion"

    def _content(self, number: int, text: str, logprobs: Any, response: Response, is_chunk: bool) -> Document:
        if logprobs is None:
            return {"text": text}
        columns: Document = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = self._written.get(number, 0)
        for entry in logprobs:
            likeliest = {each["token"]: each["logprob"] for each in (entry, *reversed(entry["top_logprobs"]))}
            in_order = dict(sorted(likeliest.items(), key=lambda pair: -pair[1]))
            for column, value in zip(
                columns.values(), (entry["token"], entry["logprob"], in_order, offset), strict=True
            ):
                column.append(value)
            offset += len(entry["token"])
        return {"text": text, "logprobs": columns}


def _tool_call(function: Document) -> Document:
    identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    return {"id": identity, "type": "function", "function": function}
