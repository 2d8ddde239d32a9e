import pytest

from fedunlearn import Refused


@pytest.fixture
def with_ids(write, patients):
    def with_ids(ids, name="id"):
        return write("sites/a.csv", [[i, *row] for i, row in zip([name, *ids], patients(), strict=True)])

    return with_ids


@pytest.mark.parametrize(
    ("name", "ids", "settings"),
    [
        ("id", range(1, 41), {}),
        ("id", range(1000, 1040), {}),
        ("ID", range(39, -1, -1), {"data__ignore": "id"}),
        ("patient_id", [n // 4 for n in range(40)], {}),
        ("Nr", range(1, 41), {}),
    ],
)
def test_a_number_is_not_taken_for_a_row_number_where_it_could_be_an_id(name, ids, settings, with_ids, train):
    run = train(data__source=with_ids(ids, name).parent, rounds=1, **settings)
    with pytest.raises(Refused, match=rf'column "{name}".*data\.row-numbers'):
        run.forget("a", samples=["7"])
    assert not run.status().requests
    train(run.path, data__source=run.folder.settings.data.source, rounds=1, data__row_numbers=True, **settings)
    assert run.forget("a", samples=["7"]).state == "done"


def test_a_file_that_is_split_is_guarded_too(with_ids, train):
    run = train(data__source=with_ids(range(1, 41)), data__clients=1, data__test_share=0, rounds=1)
    with pytest.raises(Refused, match=r"data\.row-numbers"):
        run.forget("0", samples=["7"])


@pytest.mark.parametrize("ids", [range(40), [f"P{n}" for n in range(1, 41)]], ids=["the same", "no numbers"])
def test_ids_that_cannot_be_mistaken_need_no_setting(ids, with_ids, train):
    assert train(data__source=with_ids(ids).parent, rounds=1).forget("a", samples=["7"]).state == "done"
