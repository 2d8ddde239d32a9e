import pytest
from PIL import Image

from fedunlearn.data.sources import read_holding
from fedunlearn.settings.loading import parse

SETTINGS = parse({"data.test-share": 0})


@pytest.fixture
def site(load, write, patients, tmp_path):
    """Rewrites a client's file with the rows of these numbers, and reads it as that client would."""
    header, *rows = patients()
    schema = load(write("a.csv", [header, *rows]))[0]
    return lambda *kept: read_holding(
        write("a.csv", [header, *(rows[n] for n in kept)]), SETTINGS, schema, tmp_path / "state"
    )


def test_a_row_keeps_its_number_wherever_it_moves_so_a_forgotten_one_stays_out(site):
    site(0, 1, 2, 3).register.remember(1)
    assert site(9, 3, 1, 2).train.ids.tolist() == ["4", "3", "1", "2"]


def test_row_numbers_are_trusted_after_rows_are_added_but_not_after_they_move(site):
    site(0, 1, 2).register.remember(1)
    assert site(0, 1, 2, 3).problem(["3"]) is None
    assert 'no row "7"' in site(0, 1, 2).problem(["1", "7"])
    assert "ambiguous" in site(1, 2).problem(["1"])


def test_a_rerun_of_a_round_sees_only_the_rows_that_were_there(site):
    site(0, 1).register.remember(1)
    later = site(0, 1, 2, 2)
    later.register.remember(5)
    assert [later.register.as_of(later.train, number).ids.tolist() for number in (4, 5)] == [list("01"), list("0123")]


def test_the_register_holds_no_rows(site, tmp_path):
    holding = site(0, 1, 2)
    holding.register.remember(1)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())
    assert stored
    assert holding.train.x[0, :2].numpy().tobytes() not in stored


@pytest.mark.parametrize("namesake_at_first", [False, True])
def test_an_image_keeps_its_id_when_a_namesake_comes_or_goes(namesake_at_first, load, tmp_path):
    for name in ("cat/1.png", "dog/2.png", "dog/1.png")[: 2 + namesake_at_first]:
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / "all" / name)
    schema = load(tmp_path / "all")[0]
    before = read_holding(tmp_path / "all", SETTINGS, schema, tmp_path / "state")
    before.register.remember(1)
    namesake = tmp_path / "all/dog/1.png"
    namesake.unlink() if namesake_at_first else Image.new("L", (8, 8)).save(namesake)
    after = read_holding(tmp_path / "all", SETTINGS, schema, tmp_path / "state").train.ids.tolist()
    assert after[0] == before.train.ids[0]
    assert len(set(after)) == len(after)
