import os
import warnings
from unittest import mock

import pytest
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

import _mpsshim_env
from mpsshim.base import settings
from mpsshim.patches import BUILT_IN


@st.composite
def typed(draw, word):
    """A word in any letter case, with stray spaces and quotes."""
    letters = "".join(draw(st.sampled_from([c.lower(), c.upper()])) for c in word)
    quote, space = draw(st.sampled_from(["", "'", '"'])), st.sampled_from(["", " ", "\t", "\r"])
    return f"{draw(space)}{quote}{draw(space)}{letters}{quote}{draw(space)}"


MEANINGS = {"auto": "auto", "": None}
MEANINGS |= dict.fromkeys(("1", "true", "yes", "on"), "on")
MEANINGS |= dict.fromkeys(("0", "false", "no", "off"), "off")


@given(data=st.data(), word=st.sampled_from(list(MEANINGS)))
def test_modes_as_people_type_them(data, word):
    with mock.patch.dict(os.environ, MPSSHIM_NFLOWS=data.draw(typed(word))):
        assert settings.mode("nflows") == MEANINGS[word]


@given(
    data=st.data(),
    kinds=st.sets(st.sampled_from(settings.STRICT_KINDS)),
    separator=st.sampled_from([",", ", ", " "]),
)
def test_strict_kinds_as_people_type_them(data, kinds, separator):
    with mock.patch.dict(
        os.environ, MPSSHIM_STRICT=data.draw(typed(separator.join(sorted(kinds))))
    ):
        assert set(filter(settings.strict, settings.STRICT_KINDS)) == kinds


@pytest.mark.parametrize(
    ("name", "value", "suggestion"),
    [
        ("MPSSHIM_NFLOW", "off", "MPSSHIM_NFLOWS"),
        ("mpsshim_nflows", "off", "MPSSHIM_NFLOWS"),
        ("MPSSHIM_NFLOWS", "atuo", "auto"),
        ("MPSSHIM_LOG", "verbos", "verbose"),
        ("MPSSHIM_STRICT", "cpu,precison", "precision"),
    ],
)
def test_a_typo_gets_one_warning_with_the_nearest_word(name, value, suggestion, monkeypatch):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(_mpsshim_env, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            settings.check(patch.name for patch in BUILT_IN)
    (message,) = (str(warning.message) for warning in caught)
    assert name in message and f"did you mean {suggestion}?" in message


def test_a_bad_value_never_stops_the_interpreter():
    done = run("import mpsshim; print('ran')", "-W", "error", MPSSHIM="ture", MPSSHIM_CUDAA=1)
    assert done.stdout == "ran\n"
    assert done.stderr.count("did you mean true?") == done.stderr.count("MPSSHIM_CUDAA") == 1
