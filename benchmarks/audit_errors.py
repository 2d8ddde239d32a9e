"""How often does the audit flag a true retrain, and how often does it pass a model that forgot nothing?"""

import tempfile
from collections import Counter

import cases

import fedunlearn
from fedunlearn.simulations.audit.reference_models import ReferenceModels
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage.request import Target


def main():
    arguments = cases.parser(__doc__, ["digits"], seeds=20).parse_args()
    for case in arguments.cases:
        verdicts = {name: Counter() for name in ("another retrain", "lmcleaner", "unchanged")}
        for seed in cases.seeds(arguments):
            with tempfile.TemporaryDirectory() as scratch:
                settings = cases.settings_for(case, arguments, seed=seed, scenario__name="backdoor")
                run, targets = (
                    fedunlearn.train(out=scratch, settings=settings),
                    [Target(clients=[settings["scenario.client"]])],
                )
                retrainer, before = Retrainer(run.folder), run.model()
                references = ReferenceModels(retrainer, EvalSplits(run.folder, targets), before)
                run.forget(targets[0].clients)
                for name, model in zip(
                    verdicts, (retrainer.train(targets, order_seed=99), run.model(), before), strict=True
                ):
                    verdicts[name][references.judge(name, model).verdict] += 1
        for name, counts in verdicts.items():
            print(f"{case}, {name}: {dict(counts)}")


if __name__ == "__main__":
    main()
