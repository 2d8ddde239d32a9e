import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core.schema import WORDS, Tokens
from fedunlearn.standalone import text


def ids(*texts, length=8):
    return text.encode(pa.array(texts, pa.large_string()), Tokens(), length)


@pytest.fixture
def reviews():
    rng, rows = np.random.default_rng(0), [["stars", "review", "label"]]
    for number in range(300):
        words = [*rng.choice(["the", "film", "was", "plot", "a", "very", "cast"], 6), ("awful", "superb")[number % 2]]
        rows.append([number % 5, " ".join(rng.permutation(words)), ("bad", "good")[number % 2]])
    return rows


@given(st.lists(st.text(max_size=30), min_size=1, max_size=6))
def test_a_text_s_ids_depend_on_that_text_alone(texts):
    together = ids(*texts)
    assert np.array_equal(together, np.concatenate([ids(one) for one in texts]))
    assert ((together == 0) | ((together >= text.RESERVED) & (together < WORDS))).all()


def test_case_punctuation_and_composition_do_not_matter_and_unspaced_scripts_are_split():
    assert np.array_equal(ids("Café, au LAIT!"), ids("cafe\u0301 au lait"))
    assert np.count_nonzero(ids("東京は晴れ", "", "a b c d e f g h i j"), axis=1).tolist() == [5, 0, 8]


def test_the_model_decides_whether_a_mixed_table_is_read_for_its_text(load, write, reviews):
    path = write("a.csv", reviews)
    assert [column.name for column in load(path)[0].columns] == ["stars"]
    for schema in (load(path, model="text")[0], load(path, text="review")[0]):
        assert ([column.name for column in schema.columns], schema.shape) == (["review"], (16,))
        assert "film" not in schema.model_dump_json()


@pytest.mark.parametrize("model", ["mlp", "text", "transformer"])
def test_text_is_learnt_and_predicted_from_a_list_or_a_file(model, train, write, reviews):
    path = write("a.csv", [row[1:] for row in reviews])
    run = train(data__source=path, data__partition="iid", model__name=model)
    new = ["An awful film", "SUPERB cast"]
    assert run.predict(new).argmax(1).tolist() == [0, 1]
    assert np.array_equal(run.predict(write("new.csv", [["review"], *([line] for line in new)])), run.predict(new))
