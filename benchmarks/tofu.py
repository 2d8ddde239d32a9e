"""Federated TOFU: does an erasure make a language model forget an author whose answers it has memorised?

Each author's questions are shared between two clients. One author is forgotten by the default erasure and by each
rival, and each result is set beside a retrain. Work is kept in `--out`, so the command goes on where it stopped.
"""

import argparse
import io
import json
import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from scipy.stats import ks_2samp

import fedunlearn
from fedunlearn.cli.options import key_and_value
from fedunlearn.core import keyed_ids, state_dicts
from fedunlearn.core.rows import sample
from fedunlearn.evaluation.language.evaluator import TokenScores
from fedunlearn.evaluation.language.measures import words
from fedunlearn.methods.lmcleaner.constants import MAX_EFFORT_FOR_TEXT
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage import disk
from fedunlearn.storage.request import Target
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.unlearners.table import UNLEARNERS
from fedunlearn.system import compute

SETTINGS = {
    "task": "language-model",
    "model.name": "hf:distilbert/distilgpt2",
    "model.rank": 32,
    "data.prompt": "question",
    "data.response": "answer",
    "data.subject-column": "author",
    "data.id-column": "id",
    "local.optimizer": "adam",
    "local.lr": 0.003,
    "local.batch-size": 1,
    "workers": 1,
}
MODELS = ["reordered", "default", "sampled-retrain", "gradient-ascent", "gradient-difference", "npo"]
COLUMNS = ["work", "forgotten_loss", "retained_loss", "facts", "answer_probability", "rouge_l", "extraction_strength"]
COLUMNS += ["min_k_auc", "truth_ratio", "utility", "int8_perplexity", "relearnt_perplexity"]


def deal(arguments):
    """Write each client's file, and a test file of other authors. It starts from the last, as TOFU's forget sets do."""
    by_author = defaultdict(list)
    for number, line in enumerate((arguments.data / "tofu" / "authors.jsonl").read_text("utf-8").splitlines()):
        by_author[(row := json.loads(line))["author"]].append(row | {"id": f"q{number}"})
    authors, files = [rows[: arguments.questions] for rows in by_author.values()][::-1], defaultdict(list)
    for number, rows in enumerate(authors[: arguments.authors]):
        for place, row in enumerate(rows):
            files[f"clients/{(number + place % 2) % arguments.authors:02}.jsonl"].append(row)
    files["test.jsonl"] = [rows[0] for rows in authors[arguments.authors :][:8]]
    (arguments.out / "clients").mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        if not (path := arguments.out / name).exists():
            kept = ({key: row[key] for key in ("id", "author", "question", "answer")} for row in rows)
            path.write_text("".join(json.dumps(row) + "\n" for row in kept))
    return authors[: arguments.authors]


def train(arguments, name, **more):
    files = {"data.source": arguments.out / "clients", "data.test": arguments.out / "test.jsonl"}
    files["data.alternatives"] = arguments.data.resolve() / "tofu" / "authors.jsonl"
    settings = SETTINGS | files | {"rounds": arguments.rounds, "seed": arguments.seed} | dict(arguments.set) | more
    return fedunlearn.train(out=arguments.out / name, settings=settings)


def result(arguments, name, author):
    """Make one model, and give its weights, its work as a share of retraining's, and its receipt's details."""
    if name == "before":
        return weights_of(train(arguments, "run")), 0.0, {}
    if name in ("retrain", "reordered"):
        (file := arguments.out / "author.txt").write_text(author)
        more = {"exclude-subjects": file, "log.precision": "none", "order-seed": int(name == "reordered")}
        return weights_of(train(arguments, name, **more)), 1.0, {}
    with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
        copy = fedunlearn.Run(shutil.copytree(arguments.out / "run", scratch, dirs_exist_ok=True))
        options = (
            dict(map(key_and_value, name.split(","))) if "=" in name else {} if name == "default" else {"method": name}
        )
        receipt = copy.forget(subject=author, **options)
        return weights_of(copy), receipt.client_work, receipt.details


def weights_of(run):
    log = RoundLog(run.folder)
    return log.checkpoint(log.rounds).weights.clone()


def facts_given(evaluator, model, authors):
    """Count the forgotten answers of which the model gives any word that no prompt and no other author's row has."""
    others = [row["question"] for row in authors[0]] + [
        row["question"] + " " + row["answer"] for row in chain(*authors[1:])
    ]
    common = set(words(" ".join(others)))
    pairs = evaluator.generated(model, evaluator.forgotten)
    return sum(bool(set(words(true)) & set(words(said)) - common) for true, said in pairs), [said for _, said in pairs]


def measure(run, authors, weights):
    """Measure a model. Its utility is taken on one row of each client, as generating for all is slow."""
    target = Target(subjects=keyed_ids.hashed([authors[0][0]["author"]], "subject", run.folder.id_key()))
    evaluator, model = EvalSplits(run.folder, [target]).evaluator(None), run.model()
    state_dicts.load(model, weights, run.folder.config.layout)
    brief = replace(evaluator, by_client={client: sample(rows, 1) for client, rows in evaluator.by_client.items()})
    with compute.reproducible(run.folder.settings):
        found, (facts, said) = brief.read(model), facts_given(evaluator, model, authors)
        losses = {
            f"{name}_loss": TokenScores.of(model, getattr(evaluator, name).y).loss for name in ("forgotten", "retained")
        }
    return losses | {"facts": facts, "said": said} | found.values | found.samples


def show(results):
    before, retrain = results["before"], results["retrain"]
    print("model", *COLUMNS, "off the retrain, % of the gap", "retained, % over", "forget quality", sep=" | ")
    for name, own in results.items():
        off = (own["forgotten_loss"] - retrain["forgotten_loss"]) / (
            retrain["forgotten_loss"] - before["forgotten_loss"]
        )
        over = own["retained_loss"] / retrain["retained_loss"] - 1
        quality = ks_2samp(own["forget_quality"], retrain["forget_quality"]).pvalue
        cells = [f"{own[column]:.3g}" for column in COLUMNS]
        print(name, *cells, f"{100 * off:+.1f}", f"{100 * over:+.1f}", f"{quality:.2f}", sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default="data", help="The folder of public data sets.")
    parser.add_argument("--out", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--authors", type=int, default=12, help="And as many clients.")
    parser.add_argument("--questions", type=int, default=4, help="For each author, of 20.")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="*", default=MODELS, help='Or options, such as "effort=0.33,replay=6".')
    parser.add_argument("--set", action="append", default=[], type=key_and_value, metavar="KEY=VALUE")
    arguments = parser.parse_args()
    authors, results = deal(arguments), {}
    next(each for each in UNLEARNERS if each.name == "sampled-retrain").share = MAX_EFFORT_FOR_TEXT  # for equal work
    run = train(arguments, "run")
    for name in dict.fromkeys(["before", "retrain", *arguments.models]):
        made, measured = (arguments.out / f"{name}{suffix}" for suffix in (".pt", ".json"))
        if not made.exists():
            torch.save(result(arguments, name, authors[0][0]["author"]), buffer := io.BytesIO())
            disk.write(made, buffer.getvalue())
        if not measured.exists():
            weights, work, details = torch.load(made)
            disk.write(
                measured, json.dumps(measure(run, authors, weights) | {"work": work, "details": details}).encode()
            )
        results[name] = json.loads(measured.read_bytes())
    show(results)


if __name__ == "__main__":
    main()
