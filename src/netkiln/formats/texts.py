"""The texts that a checkpoint's `.kiln` file carries, by name. They are part of the format."""

TOKENIZER = "tokenizer"  # as the `tokenizers` library saves one
CHAT_TEMPLATE = "chat_template"  # Jinja

# A JSON object. "task" is "generate", "embed", "classify" or "other", and the rest may be missing:
#   "no_tokenizer"    why there is none
#   "special_tokens"  what a template knows as bos_token and so on
#   "end_tokens"      the numbers of those that end a reply
#   "sampling"        defaults, by the names of `generate`'s arguments
#   "prompts", "default_prompt"  prefixes for an encoder's texts by name, and the name of the usual one
#   "labels"          a classifier's
#   "is_multilabel"   whether each label has a probability of its own
SETTINGS = "settings"
