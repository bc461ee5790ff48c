"""Splitting prompts, and tokenising them in C, never changes a token."""

import string
from functools import cache
from itertools import product
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from servecheck.reference.trace.ingest import byte_level as native
from servecheck.reference.trace.ingest import tokenising
from servecheck.reference.trace.ingest.tokenising import encoder_for, load_tokenizer
from servecheck.reference.trace.store.identity import pack_tokens

PARTS = [
    *("a", "b", "A", "s", "ab", "1", "12", "'", "'s", ".", "_", "(", "|", ">", "<", "\u00e9", "e", "\u0301", "\u0338"),
    *(" ", " ", "  ", "\n", "\n\n", "\r", "\t", "\u00a0", "\u2000", "\u180e", "\x1c", "\x85", "\u4f60", "\u212a"),
    *("<a>", "<b>", "<a>b", "a<", "<|x.y|>", "<A>", "\u2581"),
    *("'RE", "'ll", "'\u017f", "1234", "\u0663", "\u00b2", "\U0001f642", "\uff0c", "\x0b", "\x00"),
]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=14).map("".join), min_size=1, max_size=12)
QWEN, LLAMA3 = sorted(native._WORD_PATTERNS, key=len)


def byte_level(**options):
    return pre.ByteLevel(**{"add_prefix_space": False, **options})


def split_by(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


PIPELINES = {
    "gpt2": lambda: (None, byte_level()),
    "digits": lambda: (None, pre.Sequence([pre.Digits(individual_digits=True), byte_level()])),
    "digit-runs": lambda: (None, pre.Sequence([pre.Digits(individual_digits=False), byte_level()])),
    "qwen": lambda: (norm.NFC(), split_by(QWEN)),
    "llama3": lambda: (None, split_by(LLAMA3)),
    "other-pattern": lambda: (None, split_by(r"\S+ ?")),
    "no-pattern": lambda: (None, byte_level(use_regex=False)),
    "prefix-space": lambda: (None, byte_level(add_prefix_space=True)),
    "strip-and-fold": lambda: (norm.Sequence([norm.NFKC(), norm.Lowercase(), norm.Strip()]), byte_level()),
    "prepend": lambda: (norm.Sequence([norm.Prepend("\u2581"), norm.Replace(" ", "\u2581")]), None),
    "metaspace-first": lambda: (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "metaspace-always": lambda: (None, pre.Metaspace(prepend_scheme="always")),
    "bert": lambda: (norm.BertNormalizer(), pre.BertPreTokenizer()),
}
IN_C = ["gpt2", "digits", "digit-runs", "qwen", "llama3"]
ADDED = {
    "plain": {"<a>": {}, "<b>": {}, "<|x.y|>": {}},
    "strips": {"<a>": {"lstrip": True}, "<b>": {"rstrip": True}, "<|x.y|>": {"lstrip": True, "rstrip": True}},
    "overlaps": {"<a>": {}, "<a>b": {"lstrip": True}, "a<": {}, "b>": {}},
    "normalised": {
        "<a>": {"normalized": True},
        "<b>": {},
        "b<b": {"normalized": True},
        "\u212a.": {"normalized": True},
    },
    "single-word": {"ab": {"single_word": True}, "s": {}, "<a>": {}},
    "spaces": {"  ": {}, "\n": {}, "<b>": {"rstrip": True}, "a b": {}},
    "split-special": {"<a>": {"special": True}, "<b>": {}},
}


@cache
def merging_model():
    """Any two neighbours merge, so a cut that the tokenizer would not make changes a token."""
    text = "".join(PARTS) + "\u2581k"
    alphabet = {*text, *"".join(piece for piece, _ in byte_level().pre_tokenize_str(text))}
    pairs = list(product(sorted(alphabet), repeat=2))
    tokens = ["?", *sorted(alphabet), *map("".join, pairs)]
    return {token: id_ for id_, token in enumerate(tokens)}, pairs


def build(pipeline, added):
    backend = Tokenizer(models.BPE(*merging_model(), unk_token="?"))
    normalizer, pre_tokenizer = PIPELINES[pipeline]()
    if normalizer:
        backend.normalizer = normalizer
    if pre_tokenizer:
        backend.pre_tokenizer = pre_tokenizer
    backend.add_tokens([AddedToken(text, **{"normalized": False, **flags}) for text, flags in ADDED[added].items()])
    backend.enable_truncation(3)
    # Before version 5, transformers overwrites the backend's add_prefix_space with its own.
    options = {"split_special_tokens": added == "split-special", "add_prefix_space": pipeline == "prefix-space"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def assert_exact(tokenizer, encode, texts):
    encoded = encode(texts)
    expected = tokenizer(texts, add_special_tokens=False, padding=False, truncation=False)["input_ids"]
    for text, actual, tokens in zip(texts, encoded, expected, strict=True):
        assert actual == pack_tokens(tokens), text


@cache
def every_configuration():
    tokenizers = [build(*each) for each in product(PIPELINES, ADDED)]
    return [(tokenizer, encoder_for(tokenizer)) for tokenizer in tokenizers]


@given(TEXTS)
def test_the_shortcut_changes_no_token(texts):
    for tokenizer, encode in every_configuration():
        assert_exact(tokenizer, encode, texts)


@pytest.mark.parametrize("pipeline", IN_C)
def test_every_ascii_character_after_a_word(pipeline):
    tokenizer = build(pipeline, "plain")
    texts = list(map("".join, product(["a", "'s", "1", ".", "\n", "\u180e", "\u0301"], string.printable, PARTS[::4])))
    assert_exact(tokenizer, encoder_for(tokenizer), texts)


def test_prompts_are_split_before_added_tokens():
    assert tokenising.message_splitter(build("qwen", "plain").backend_tokenizer)("x<a>y\n<b>") == ["x", "<a>y\n", "<b>"]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_only_the_known_pipelines_run_in_c(pipeline):
    assert bool(native.native_encoder(build(pipeline, "plain").backend_tokenizer)) == (pipeline in IN_C)


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_merges_are_applied_in_the_librarys_order(seed, ignore_merges):
    """Random merges over three letters overlap in every way. The letter d has no token, and one word is very long."""
    rng, tokens, merges = Random(seed), ["a", "b", "c", "\u0120"], {}
    while len(merges) < 60:
        merges[pair := (rng.choice(tokens[:20]), rng.choice(tokens[:12]))] = None
        tokens.append("".join(pair))
    vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys([*tokens, "abcabc", "cab"]))}
    backend = Tokenizer(models.BPE(vocabulary, rng.sample(list(merges), 60), ignore_merges=ignore_merges))
    backend.pre_tokenizer = byte_level()
    encode = native.native_encoder(backend)
    texts = ["".join(rng.choices("aabbc d", [9, 9, 9, 9, 9, 4, 1], k=rng.randrange(40))) for _ in range(300)]
    for text in [*texts, "abcabc", "cab", "ab" * 512, "ab" * 513, "\u4f60" * 342]:
        assert encode(text) == pack_tokens(backend.encode(text).ids), text


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["digits", "qwen"])
def test_every_character_has_the_class_that_the_library_gives_it(pipeline):
    """Any two bytes merge, so a character that is put into the wrong word changes a token."""
    alphabet = native.byte_characters()
    pairs = [(a, b) for a, b in product(alphabet, repeat=2) if a in "e1.\u0120'" or b in "e1.\u0120"]
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *map("".join, pairs)])}
    backend = Tokenizer(models.BPE(vocabulary, pairs))
    backend.normalizer, backend.pre_tokenizer = PIPELINES[pipeline]()[0] or norm.Sequence([]), PIPELINES[pipeline]()[1]
    encode = native.native_encoder(backend)
    known = [c for c in map(chr, range(0x110000)) if native._classify(c, pipeline == "qwen") != native._Class.UNKNOWN]
    texts = [f"e{c}1{c}.{c}'{c}e {c}{c} " for c in known if not "\ue100" < c < "\uf800" and c < "\U000f0000"]
    for text, expected in zip(texts, backend.encode_batch_fast(texts), strict=True):
        assert encode(text) == pack_tokens(expected.ids), ascii(text)


def test_a_small_cache_changes_no_token(monkeypatch):
    monkeypatch.setattr(tokenising, "_CACHE_BYTES", 2000)
    tokenizer = build("gpt2", "plain")
    encode = encoder_for(tokenizer)
    for first, second in product(PARTS[:12], repeat=2):
        assert_exact(tokenizer, encode, [f"<a>{first} {second}<b> ab"])


def test_a_class_that_changes_the_call_is_called():
    class Shouting(PreTrainedTokenizerFast):
        def __call__(self, texts, **options):
            return super().__call__([text.upper() for text in texts], **options)

    tokenizer = Shouting(tokenizer_object=build("gpt2", "plain").backend_tokenizer)
    assert_exact(tokenizer, encoder_for(tokenizer), ["a<b> a"])


@cache
def published(name):
    tokenizer = load_tokenizer(name)
    return tokenizer, encoder_for(tokenizer)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"),
        *("google-t5/t5-small", "google-bert/bert-base-uncased"),
    ],
)
@given(data=st.data())
def test_published_tokenizers(name, data):
    tokenizer, encode = published(name)
    parts = st.sampled_from(PARTS) | st.sampled_from(sorted(tokenizer.get_added_vocab())[:8]) | st.text(max_size=4)
    assert_exact(tokenizer, encode, data.draw(st.lists(st.lists(parts, max_size=20).map("".join), min_size=1)))
