"""A corpus and a tokenizer that need no download."""

from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

PAD, BEGIN, END = "<|pad|>", "<|begin|>", "<|end|>"
CHAT_TEMPLATE = (
    "{{ bos_token + 'tools: ' + tools | tojson + eos_token if tools }}"
    "{% for turn in messages %}{{ bos_token + turn.role + ': ' }}"
    "{{ '<think>' + turn.reasoning_content + '</think>' if turn.reasoning_content }}{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant:' }}{% endif %}"
)


def builtin_documents() -> list[str]:
    """The language reference that ships with Python for `help()`."""
    return [topics[name] for name in sorted(topics)]


def builtin_tokenizer(max_vocab_size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE learnt from the built-in documents. It can encode any text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    start = {"special_tokens": [PAD, BEGIN, END], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=max_vocab_size, show_progress=False, **start)
    tokenizer.train_from_iterator(builtin_documents(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, bos_token=BEGIN, eos_token=END, chat_template=CHAT_TEMPLATE
    )
