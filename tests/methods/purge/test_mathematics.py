import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedunlearn.methods.purge.ensemble import Ensemble
from fedunlearn.methods.purge.jitter import Jitter
from fedunlearn.methods.purge.plan import TeachingPlan, speedup
from fedunlearn.methods.purge.settings import PurgeSettings


@given(
    st.sets(st.sampled_from("abcde")),
    st.sampled_from("abcde"),
    st.sampled_from(["incremental", "every-teacher", "one-teacher"]),
    st.integers(1, 3),
)
def test_a_student_rolls_back_to_the_first_slice_whose_labellers_change(others, client, labels, slices):
    plan, others = (
        TeachingPlan(tuple("abcde"), PurgeSettings(students=1, slices=slices, labels=labels), 0),
        others - {client},
    )
    changed = [n for n in range(5 * slices) if plan.labellers(0, n, others) != plan.labellers(0, n, others | {client})]
    assert plan.first_labelled(0, client, others) == plan.first_labelled(0, client, others | {client}) == changed[0]


@given(st.integers(1, 40), st.integers(1, 50))
def test_groups_share_out_the_roster_evenly(teachers, students):
    roster = tuple(map(str, range(teachers)))
    groups = TeachingPlan(roster, PurgeSettings(students=students), 0).groups
    assert tuple(itertools.chain(*groups)) == roster and len(groups) == min(teachers, students)
    assert max(map(len, groups)) - min(map(len, groups)) <= 1


@given(st.integers(1, 32), st.integers(1, 8), st.integers(1, 8))
def test_the_formula_is_the_work_counted_slice_by_slice(students, chunks, slices):
    work = np.arange(1, chunks * slices + 1)
    mean_request = np.mean([work[spec * slices :].sum() for spec in range(chunks)])
    assert speedup(students, chunks, slices) == pytest.approx(students * work.sum() / mean_request)


def test_the_ensemble_divides_by_how_much_of_each_class_was_taught():
    students = {"0": nn.Identity(), "1": nn.Identity()}
    ensemble = Ensemble(students, torch.tensor([[0.9, 0.1, 0.0], [0.7, 0.3, 0.0]]), torch.tensor(1.0))
    probabilities = ensemble(torch.tensor([[0.6, 0.3, 0.1]]).log()).exp()
    torch.testing.assert_close(probabilities, torch.tensor([[1 / 3, 2 / 3, 0]]), atol=0.005, rtol=0)


def test_a_lone_student_is_served_as_it_is_whatever_the_temperature():
    logits = torch.tensor([[3.0, -1.0, 0.5]])
    ensemble = Ensemble({"0": nn.Identity()}, torch.full((1, 3), 1 / 3), torch.tensor(4.0))
    torch.testing.assert_close(ensemble(logits), logits.log_softmax(1))


def test_a_shift_never_mixes_colour_channels():
    red = torch.zeros(2, 32, 32, 3).index_fill(3, torch.tensor(0), 1) * torch.rand(2, 32, 32, 1)
    shifted = Jitter.for_model(nn.Conv2d(3, 1, 3), (32, 32, 3), 0.25)(red, np.random.default_rng(0))
    assert not torch.equal(shifted, red) and not shifted[..., 1:].any()
