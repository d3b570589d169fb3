"""A value as people really type it gives the clean result, or a message that names the cause."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ballast.cli.options import seconds_of
from ballast.cli.override import assignments
from ballast.decide.settings import PARSERS, BadSetting, parse
from ballast.model.messages import BadInput
from ballast.model.policy import PolicySpec

PARAMETERS = {"large": " 900\n", "blank": "", "loop": "[loop]"}
EVENING = 1_896_112_800  # 2030-01-31T18:00:00Z
SAME = [
    ("enabled", True, ["true", "True", " TRUE ", "true\r\n", '"true"', "\u201ctrue\u201d"]),
    ("enabled", False, ["false", "\tFalse", "\u2018false\u2019"]),
    ("load", 900, ["900", " 900\n", "+900", "0900", "900.0", "\u00a0900", "\u201e900\u201c"]),
    ("load", 900, ["[large]", " [ large ] ", '"[large]"', "\u201c[large]\u201d"]),
    ("load", 1, ["0", "0.4", "1"]),
    ("pin", 2, ["2", "2\n", "'2'", "02"]),
    ("allowed-shards", (0, 2, 3), ["0,2-3", "3, 2, 0,", "0, 2 - 3\n", "0,2\u20133", "0,2,2-3"]),
    ("group", "caf\u00e9", ["caf\u00e9", "CAF\u00c9 ", "cafe\u0301"]),
    ("hold-until", EVENING, ["2030-01-31T18:00:00Z", "2030-01-31t18:00z\n"]),
    ("hold-until", EVENING, ["2030-01-31 19:00:00+01:00", "2030-01-31 18:00 UTC"]),
]
REFUSED = [
    ("enabled", "true or false", ["yes", "1", "", "on"]),
    ("load", "thousands separators", ["1,000", "1.000", "1 000", "1_000", "1'000", "1\u202f000"]),
    ("load", "thousands separators", ["1,000,000", "1,00,000", "1.200,50"]),
    ("load", "without a comma", ["1,5"]),
    ("load", "from 0 to", ["-1", "1k", "nan", "inf", "1e3", "", "1000000001", "9[large]"]),
    ("load", "ZERO WIDTH", ["900\u200b", "\ufeff900"]),
    ("load", "FULLWIDTH DIGIT NINE", ["\uff19"]),
    ("load", "QUOTATION MARK", ["\u201c900", '900"']),
    ("load", "add 'huge' to the policy", ["[huge]"]),
    ("load", r"or write \[large\]", ["[Large]", "[larg]"]),
    ("load", "that parameter is", ["[blank]", "[loop]"]),
    ("pin", "one shard's number", ["-1", "1.5", "1,2", "shard-1", "1000"]),
    ("allowed-shards", "such as 0,2-4", ["", ",", "4-2", "0 1", "0;1", "1-", "1-2-3"]),
    ("allowed-shards", "without them", ["[0, 1]", "[]"]),
    ("allowed-shards", "at most 4096", ["0-999," * 1000]),
    ("group", "up to 63", ["", "a b", "a" * 64]),
    ("hold-until", "with its zone", ["2030-01-31", "2030-01-31T18:00", "2h", "31/01/2030"]),
]


@pytest.mark.parametrize(("key", "value", "texts"), SAME)
def test_spellings_of_one_value(key, value, texts):
    assert {text: parse(key, text, PARAMETERS) for text in texts} == dict.fromkeys(texts, value)


@pytest.mark.parametrize(("key", "cause", "texts"), REFUSED)
def test_a_refusal_names_its_cause(key, cause, texts):
    for text in texts:
        with pytest.raises(BadSetting, match=cause):
            parse(key, text, PARAMETERS)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(PARSERS)), st.text() | st.text('0123456789-,.:+TZ[]" '))
def test_any_text_gives_a_value_or_a_printable_remedy(key, text):
    try:
        outcome = parse(key, text, PARAMETERS)
    except BadSetting as remedy:
        outcome = str(remedy)
    assert outcome is not None and str(outcome).isprintable()


@pytest.mark.parametrize("text", ["90m", "1h30m", "1h 30m", "1.5h", " 90M\n", "5400s"])
def test_spellings_of_an_overrides_duration(text):
    assert seconds_of(text, "--for", 30) == 5400


@pytest.mark.parametrize("text", ["90", "1,5h", "2h30", "-1h", "0s", "31d", "1mo", "", "soon"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(BadInput, match="such as 90m"):
        seconds_of(text, "--for", 30)


def test_an_overrides_words():
    words = ["Pin = 2", "ballast.dev/load=900", "hold"]
    assert assignments(words, PolicySpec(), 3, EVENING) == {
        "pin": "2",
        "load": "900",
        "hold-until": "2030-01-31T18:00:00Z",
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["pin", "2"], "pin=VALUE"),
        (["laod=2"], "Did you mean load"),
        (["pin=3"], "from 0 to 2"),
        (["allowed-shards=3-5"], "from 0 to 2"),
        (["pin=1", "pin=2"], "twice"),
        (["load=1,000"], "thousands"),
    ],
)
def test_a_bad_override_is_refused(words, cause):
    with pytest.raises(BadInput, match=cause):
        assignments(words, PolicySpec(), 3, EVENING)
