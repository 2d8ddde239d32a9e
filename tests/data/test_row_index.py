"""A client's rows keep their identities while its file changes, and a forgotten one is never taken for new."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedunlearn.core.omitted import NOTHING, Omitted, RowNames
from fedunlearn.core.schema import Column, Schema
from fedunlearn.data.client_data import Unmatched
from fedunlearn.data.client_files import read_client_data
from fedunlearn.data.digests import Digests
from fedunlearn.data.row_record import RecordFile
from fedunlearn.errors import Refused
from fedunlearn.settings.loading import parse
from tests.hospitals import patients, renamed_wards, respelt_ids, shuffled

COLUMNS = [Column(name="age", role="number"), Column(name="pressure", role="number")]
SCHEMA = Schema(
    classes=("no", "yes"), shape=(26,), kind="float", columns=[*COLUMNS, Column(name="ward", role="category", width=24)]
)
ROWS, NEW = patients("a", 20), patients("new", 5)


class Site:
    def __init__(self, folder, ids):
        self.folder, self.state, self.ids, self.omitted = folder, folder / "sites" / "a", ids, NOTHING
        self.first = self.read(ROWS)
        self.first.save(1)

    def read(self, rows, **more):
        lines = [["patient", "age", "pressure", "ward", "label"], *rows]
        (path := self.folder / "a.csv").write_text("".join(",".join(line[1 - self.ids :]) + "\n" for line in lines))
        values = {"data.test-share": 0, "data.id-column": "patient" * self.ids} | more
        return read_client_data(path, parse(values), SCHEMA, self.state, self.omitted)

    def names(self, *numbers):
        return tuple(f"a-p{number}" if self.ids else str(number) for number in numbers)

    def forget(self, *numbers):
        self.omitted = Omitted(rows=self.names(*numbers))
        self.read(ROWS).save()

    def trained_on(self, rows):
        """Which of `rows` a new round takes, by the ids that they were made with."""
        client_data = self.read(rows)
        client_data.check()
        client_data.save(2)
        kept = ~np.isin(client_data.train.keys, client_data.named(self.omitted))
        return sorted(row[0].lower() for row, keep in zip(rows, kept, strict=True) if keep)


@pytest.fixture(params=[False, True], ids=["numbered", "with ids"])
def site(request, tmp_path):
    return Site(tmp_path, request.param)


@pytest.fixture
def numbered(tmp_path):
    return Site(tmp_path, ids=False)


def without(rows, *numbers):
    return [row for place, row in enumerate(rows) if place not in numbers]


def corrected(rows, *numbers):
    return [[row[0], "99.5", *row[2:]] if place in numbers else row for place, row in enumerate(rows)]


HARMLESS = {
    "unchanged": lambda rows: rows,
    "a category renamed in every row": renamed_wards,
    "ids respelt": respelt_ids,
    "sorted": shuffled,
    "numbers written another way": lambda rows: [[row[0], f"{row[1]}00", *row[2:]] for row in rows],
    "cells corrected, a forgotten row's too": lambda rows: corrected(rows, 2, 3, 9),
    "rows added": lambda rows: rows + NEW,
    "sorted with rows added": lambda rows: shuffled(rows + NEW),
    "renamed with rows added": lambda rows: renamed_wards(rows) + NEW,
    "the forgotten deleted": lambda rows: without(rows, 3, 4),
    "the forgotten deleted and rows added": lambda rows: without(rows, 3, 4) + NEW,
    "the forgotten deleted and a category renamed": lambda rows: renamed_wards(without(rows, 3, 4)),
    "the forgotten moved to the end": lambda rows: without(rows, 3, 4) + rows[3:5],
}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_after_an_ordinary_edit_the_forgotten_rows_stay_out_and_every_other_stays_in(site, edit):
    site.forget(3, 4)
    rows = edit(ROWS)
    assert site.trained_on(rows) == sorted({row[0].lower() for row in rows} - {"a-p3", "a-p4"})
    site.read(rows).check(range(1, 2))


def test_forgotten_rows_stay_out_when_a_backup_brings_them_back(site):
    site.forget(3, 4)
    site.trained_on(renamed_wards(without(ROWS, 3, 4)))
    assert site.trained_on(shuffled(ROWS)) == sorted(row[0] for row in without(ROWS, 3, 4))


def test_a_file_that_cannot_be_matched_is_stopped_unless_it_is_accepted(site):
    site.forget(3, 4)
    rows = shuffled(respelt_ids(renamed_wards(ROWS)))
    with pytest.raises(Unmatched, match="cannot be told from rows that it must leave out"):
        site.trained_on(rows)
    site.read(rows, **{"data.unmatched-rows": "accept"}).check(range(1, 2))


EDITS = st.one_of(
    st.sampled_from([renamed_wards, respelt_ids, shuffled, lambda rows: ROWS]),
    st.builds(lambda some: lambda rows: without(rows, *some), st.sets(st.integers(0, 19), max_size=3)),
    st.builds(lambda some: lambda rows: corrected(rows, *some), st.sets(st.integers(0, 19), max_size=3)),
    st.builds(lambda seed: lambda rows: rows + patients(f"new{len(rows)}-{seed}", 2), st.integers(0, 10**6)),
)


@settings(max_examples=150)
@given(
    st.booleans(),
    st.sets(st.integers(0, 19), min_size=1, max_size=4),
    st.lists(st.lists(EDITS, max_size=2), max_size=3),
)
def test_no_edits_bring_a_forgotten_row_back(tmp_path_factory, ids, forgotten, sessions):
    site, rows = Site(tmp_path_factory.mktemp("site"), ids), ROWS
    site.forget(*forgotten)
    for edits in sessions:
        for edit in edits:
            rows = edit(rows)
        try:
            assert not {f"a-p{number}" for number in forgotten}.intersection(site.trained_on(rows))
        except Unmatched:
            return


def test_a_row_draws_the_same_wherever_it_moves_and_however_its_id_is_spelt(site):
    moved = site.read(respelt_ids(ROWS[::-1])).train
    assert moved.keys.tolist() == site.first.train.keys.tolist()[::-1]


def test_a_rerun_of_a_round_sees_only_the_rows_that_were_there(site):
    later = site.read(ROWS + NEW)
    later.save(5)
    assert [len(later.as_of(later.train, number)) for number in (4, 5)] == [20, 25]


def test_only_the_rounds_that_had_a_lost_row_cannot_be_run_again(site):
    later = site.read(without(ROWS, 7))
    later.save(5)
    later.check(range(5, 9))
    with pytest.raises(Unmatched, match="1 of the rows that it trained on"):
        later.check(range(4, 9))
    site.read(ROWS).check(range(4, 9))


def test_the_rows_of_an_erased_class_may_be_deleted_first(site):
    site.omitted = Omitted(classes=(1,))
    site.read([row for row in ROWS if row[4] == "no"]).check(range(1, 2))


def test_equal_rows_are_told_apart_by_which_was_forgotten(tmp_path):
    site, twice = Site(tmp_path, ids=False), [*ROWS, ROWS[3]]
    site.read(twice).save(2)
    site.omitted = Omitted(rows=("3",))
    client_data = site.read(without(twice, 3))
    client_data.check(range(1, 3))
    assert client_data.train.ids[-1] == "20"


def test_a_row_number_means_the_file_as_it_was_while_only_forgotten_rows_have_left_it(numbered):
    numbered.forget(3)
    assert numbered.read(without(ROWS, 3)).problem(RowNames(rows=["2", "10", "19"])) is None
    assert numbered.read(without(ROWS, 3, 10)).problem(RowNames(rows=["10", "12"])) is None
    assert numbered.read(ROWS + NEW).problem(RowNames(rows=["24"])) is None
    assert 'no row "30"' in numbered.read(ROWS).problem(RowNames(rows=["1", "30"]))
    assert numbered.read(without(ROWS, 8)).problem(RowNames(rows=["7"])) is None
    for rows in (without(ROWS, 8), ROWS[::-1], NEW + ROWS):
        assert "ambiguous" in numbered.read(rows).problem(RowNames(rows=["9"]))


def test_ids_that_were_dealt_again_keep_the_forgotten_row_out_and_are_refused_in_requests(tmp_path):
    site = Site(tmp_path, ids=True)
    site.forget(3)
    renumbered = [[f"a-p{number}", *row[1:]] for number, row in enumerate(ROWS[1:])]
    client_data = site.read(renumbered)
    assert np.flatnonzero(np.isin(client_data.train.keys, client_data.named(site.omitted))).tolist() == [2]
    assert "another row's" in client_data.problem(RowNames(rows=["a-p7"]))


def test_a_respelt_id_names_its_row_in_a_request(tmp_path):
    site = Site(tmp_path, ids=True)
    site.omitted = Omitted(rows=("A-P3",))
    assert site.read(respelt_ids(ROWS)).problem(RowNames(rows=["A-P3"])) is None
    site.read(respelt_ids(ROWS)).save()
    assert "a-p3" not in site.trained_on(ROWS)


def test_without_the_key_the_record_confirms_no_row(site, monkeypatch):
    site.forget(3)
    stored, client_data = RecordFile(site.state).path.read_bytes(), site.read(ROWS)
    digests = Digests.of(client_data.contents.rows, client_data.train.x, ["age", "pressure", "ward"])
    assert not any(value.tobytes() in stored for value in (*digests.whole, *digests.sketches, *client_data.train.keys))
    key = shutil.move(site.folder / "row-key", site.folder / "elsewhere")
    with pytest.raises(Refused, match="FEDUNLEARN_ROW_KEY"):
        site.read(ROWS)
    monkeypatch.setenv("FEDUNLEARN_ROW_KEY", str(key))
    assert len(site.trained_on(ROWS)) == 19


def test_nothing_but_one_hash_is_kept_of_a_forgotten_row(site):
    site.forget(3)
    file = RecordFile(site.state)
    assert np.flatnonzero(file.decrypt(file.arrays()).sketches == 0).tolist() == [3]


@pytest.mark.parametrize("namesake_at_first", [False, True])
def test_an_image_keeps_its_identity_when_a_namesake_comes_or_goes(namesake_at_first, load, tmp_path):
    for name in ("cat/1.png", "dog/2.png", "dog/1.png")[: 2 + namesake_at_first]:
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / "all" / name)
    given = (parse({"data.test-share": 0}), load(tmp_path / "all")[0], tmp_path / "sites" / "a", NOTHING)
    before = read_client_data(tmp_path / "all", *given)
    before.save(1)
    namesake = tmp_path / "all/dog/1.png"
    namesake.unlink() if namesake_at_first else Image.new("L", (8, 8)).save(namesake)
    after = read_client_data(tmp_path / "all", *given).train.keys.tolist()
    assert after[0] == before.train.keys[0] and len(set(after)) == len(after)
