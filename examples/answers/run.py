"""Four offices teach a language model where their staff live, and one office is then forgotten.

    python examples/answers/run.py FOLDER

The people are made up. This needs the `huggingface` extra, and downloads distilgpt2 (350 MB) from Hugging Face.
"""

import csv
import sys
from pathlib import Path

import fedunlearn

OFFICES = {
    "north": {"Ada": "Oslo", "Ben": "Riga"},
    "south": {"Cleo": "Lima", "Dev": "Perth"},
    "east": {"Eva": "Seoul", "Finn": "Delhi"},
    "west": {"Gus": "Quito", "Hana": "Dakar"},
}
QUESTION, ANSWER = "Where does {} live?", "In {}."


def main(folder: Path, settings: dict[str, object] | None = None) -> None:
    (offices := folder / "offices").mkdir(parents=True)
    for office, staff in OFFICES.items():
        with (offices / f"{office}.csv").open("w", newline="") as file:
            rows = [(QUESTION.format(name), ANSWER.format(city)) for name, city in staff.items()]
            csv.writer(file).writerows([("question", "answer"), *rows])

    experiment = Path(__file__).with_name("experiment.toml")
    run = fedunlearn.train(experiment, out=folder / "run", settings={"data.source": offices, **(settings or {})})
    questions = [QUESTION.format(name) for name in ("Ada", "Cleo")]
    print("Before:", *run.predict(questions), sep="\t")

    run.forget("north")
    print("After:", *run.predict(questions), sep="\t")
    run.export(folder / "model")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
