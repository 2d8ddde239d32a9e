import shutil

import pytest
import torch

import fedunlearn
from fedunlearn.evaluation.language import measures
from fedunlearn.simulations.audit import reference_models
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage.request import Target

OF_MEMORY = ("answer_probability", "rouge_l", "extraction_strength", "min_k_auc")


def test_a_truth_ratio_is_of_probabilities_for_each_token():
    right, wrong = torch.tensor([0.5, 0.5]), [torch.tensor([0.1]), torch.tensor([0.4, 0.4, 0.4])]
    assert measures.truth_ratio(-right.log(), [-each.log() for each in wrong]) == pytest.approx(0.2 / 0.5)


def test_a_comparison_tells_retraining_from_doing_nothing(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(reference_models, "REORDERED", 1)
    monkeypatch.setattr(reference_models, "INDEPENDENT", 0)
    methods = ["none", "retrain", "sampled-retrain"]
    nothing, retrain, sampled = (
        fedunlearn.compare(out=tmp_path, settings=settings, methods=methods, seeds=1).seeds[0].trials
    )
    kept, gone = ({name: found.value for name, found in trial.findings.items()} for trial in (nothing, retrain))
    assert (nothing.verdict, retrain.verdict) == ("outside the noise", "within the noise")
    assert kept["rouge_l"] == kept["extraction_strength"] == kept["min_k_auc"] == 1
    assert all(gone[name] < kept[name] for name in OF_MEMORY) and gone["truth_ratio"] > kept["truth_ratio"]
    assert all(gone[f"{when}_perplexity"] > 1.5 * kept[f"{when}_perplexity"] for when in ("forgotten", "int8"))
    assert gone["relearnt_perplexity"] > kept["relearnt_perplexity"] and gone["utility"] > 0.7
    assert gone["forget_quality"] == 1 > kept["forget_quality"]
    assert sampled.receipts[0].client_work == pytest.approx((9 / 3 + 1) / 10, abs=1e-3)
    assert "Extraction strength" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("method", ["gradient-ascent", "gradient-difference", "npo"])
def test_a_rival_raises_the_loss_of_the_named_row_most(method, taught):
    rows = EvalSplits(taught.folder, [Target(clients=["2"])]).forgotten
    task, before = taught.folder.config.task, taught.model()
    assert taught.forget("2", samples=["r5"], method=method).guarantee == "none"
    rise = task.fit(before(rows.x), rows.y) - task.fit(taught.model()(rows.x), rows.y)
    assert rows.ids[int(rise.argmax())] == "r5" and rise.max() > 0.05


def test_a_faulty_file_of_alternatives_is_refused(taught, tmp_path):
    path = shutil.copy(taught.folder.settings.data.alternatives, tmp_path / "other.jsonl")
    path.write_text(path.read_text() + '{"question": "Where?"}\n')
    run = fedunlearn.train(out=taught.path, settings={"data.alternatives": path})
    run.forget("0", replay=0)
    with pytest.raises(fedunlearn.Refused, match="line 11: perturbed_answer"):
        run.audit()
    path.write_text('{"question": "Where?", "perturbed_answer": ["In Oslo."]}')
    with pytest.raises(fedunlearn.Refused, match="none of the audited rows' prompts"):
        run.audit()
