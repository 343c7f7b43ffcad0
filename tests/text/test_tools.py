import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netkiln.text.errors import OptionError
from netkiln.text.grammars import Grammar, Vocabulary, json_rule
from netkiln.text.templates import ChatTemplate
from netkiln.text.tokens import Tokens
from netkiln.text.tools import CallFormat, CallReader
from tests.checkpoints import TEMPLATE, byte_tokenizer

# The ways that families of models spell a call.
SPELLINGS = {
    "tags": '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>',
    "bare": '{{"name": "{}", "parameters": {}}}',
    "control tokens": "[CALLS]{}[ARGS]{}",
    "fenced": "[CALLS]function {}\n```json\n{}\n```",
}
ARGUMENTS = st.dictionaries(st.text(max_size=3), st.text('ab}"<{', max_size=5) | st.integers(), max_size=2)


def format_of(spelling):
    before, between, after = spelling.format("\0", "\0").split("\0")
    call = "{{ " + f"{before!r} + c.function.name + {between!r} ~ (c.function.arguments | tojson) ~ {after!r}" + " }}"
    source = TEMPLATE.replace("<|end|>", "{% for c in each.tool_calls or [] %}" + call + "{% endfor %}<|end|>")
    return CallFormat.of(ChatTemplate(source, {}))


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
@given(calls=st.lists(st.tuples(st.sampled_from(["get", "get_all"]), ARGUMENTS), max_size=2), size=st.integers(1, 9))
def test_calls_are_read_as_the_template_writes_them(spelling, calls, size):
    text = "I will <look>. " + "\n".join(spelling.format(name, json.dumps(given)) for name, given in calls)
    reader = CallReader(format_of(spelling), ["get", "get_all"])
    shown = "".join(reader.add(text[at : at + size]) for at in range(0, len(text), size))
    rest, found = reader.finish()
    assert shown + rest == "I will <look>. "
    assert [(name, json.loads(given)) for name, given in found] == calls


def test_a_broken_call_stays_text_and_a_template_without_calls_has_no_format():
    reader, text = CallReader(format_of(SPELLINGS["tags"]), ["get"]), 'a <tool_call>{"name": "get", "arguments": {"b'
    assert (reader.add(text), reader.finish()) == ("a ", (text[2:], []))
    assert CallFormat.of(ChatTemplate(TEMPLATE, {})) is None


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("preface", ["", "Well. "])
def test_a_grammar_holds_the_arguments_to_their_schema(spelling, preface):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["[CALLS]", "[ARGS]"])
    tokenizer.add_tokens(["<tool_call>"])
    tokens, form = Tokens(tokenizer.to_str()), format_of(spelling)
    vocabulary = Vocabulary(tokens.saved, tokenizer.get_vocab_size(), [2])
    rules = {"get": json_rule({"type": "object", "properties": {"n": {"type": "integer"}}})}

    def spell(text):
        return [json.dumps(x) if isinstance(x, str) else vocabulary.terminal(x) for x in tokens.split_at_added(text)]

    def follow(arguments):
        lark = form.text_then_call(rules, spell) if preface else form.call_or(None, rules, spell)
        grammar = Grammar(vocabulary, lark, "tools")
        for token in tokens.encode(preface + form.opening + "get" + form.middle + arguments).ids:
            grammar.mask(np.zeros(tokenizer.get_vocab_size(), np.float32))
            grammar.accept(token)
        return grammar.is_complete

    assert follow('{"n": 12}')
    with pytest.raises(OptionError):
        follow('{"n": "twelve"}')
