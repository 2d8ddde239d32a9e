"""FedAvg in `pfl`, on exported work. It prints the time at which each round ended. `torchrun` starts several."""

import asyncio
import itertools
import json
import sys
import time

import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.ends = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.ends.append(time.time())
        return False, Metrics()


def main(path, threads):
    torch.set_num_threads(int(threads))
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl counts on one that Python 3.14 no longer makes
    work = torch.load(path, weights_only=False)
    module, rounds, clock = work["model"].train(), len(work["cohorts"]), Clock()
    module.loss, module.metrics = lambda x, y: F.cross_entropy(module(x), y), lambda x, y: {}
    model = PyTorchModel(module, work["optimizer"], torch.optim.SGD(module.parameters(), lr=1.0))
    order = itertools.cycle(itertools.chain.from_iterable(work["cohorts"]))
    clients = FederatedDataset(lambda client: Dataset(work["rows"][client], user_id=client), lambda: next(order))
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, train_cohort_size=len(work["cohorts"][0]), val_cohort_size=None),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=work["lr"], local_batch_size=work["batch"]),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    print(f"\nends {json.dumps(clock.ends)}\n", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
