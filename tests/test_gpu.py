import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("model", ["cnn", "tests.models:Awkward"])
@pytest.mark.parametrize("strategy", ["fedavg", "fedadam"])
def test_on_a_gpu_runs_repeat_and_each_method_works(train, model, strategy):
    settings = {"device": "cuda", "model__name": model, "strategy": strategy, "rounds": 6}
    run = train(**settings)
    assert run.model_sha256 == train(**settings).model_sha256
    suppression = run.forget(label=3)
    assert suppression.details["filter"] == "fitted" and not run.predict("digits")[:, 3].any()
    assert run.restore(suppression.id).model_after == suppression.model_before
    assert run.forget("1").details["checked"]
    assert run.forget("2", method="retrain").model_after == train(**settings, exclude="1,2").model_sha256
