import pytest

import fedunlearn
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import parse


@pytest.mark.parametrize(
    ("key", "natural", "spellings"),
    [
        ("exclude", ("3", "Paris, Texas"), ['3, "Paris, Texas"', [3, "Paris, Texas"], '[3, "Paris, Texas"]']),
        ("exclude", ("3",), [3, "3", ["3"]]),
        ("exclude-classes", ("[0-9]",), ["[0-9]"]),
        ("data.shape", (3, 32, 32), ["3, 32,32", [3, 32, 32]]),
        ("data.ignore", (), ["", [], None]),
        ("workers", None, [0, "0", "", None]),
        ("server.lr", None, [0.0, "0.0", ""]),
        ("log.window", 4, [4, "4"]),
        ("serve", None, ["", None]),
        ("purge.teacher-models", ("cnn", "3=mlp"), ["cnn, 3=mlp", ["cnn", "3=mlp"]]),
    ],
)
def test_every_spelling_gives_the_natural_value(key, natural, spellings):
    assert [parse({key: spelling}).dotted()[key] for spelling in spellings] == [natural] * len(spellings)


def test_no_default_is_an_empty_text():
    assert [key for key, value in Settings().dotted().items() if value == ""] == []


@pytest.mark.parametrize(
    ("key", "value"), [("data.shape", "3,0"), ("workers", -1), ("exclude", ["a\0"]), ("exclude", [[1]])]
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    with pytest.raises(fedunlearn.Refused, match=f'setting "{key}"'):
        parse({key: value})


def test_a_run_goes_on_under_the_other_spelling(train):
    run = train(rounds=1, exclude="1,2", workers=0)
    assert train(out=run.path, rounds=2, exclude=[1, 2], workers=None).status().clients["2"] == "excluded"
