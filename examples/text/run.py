"""Ten clients train a classifier on a pretrained sentence encoder, and one is then forgotten.

    python examples/text/run.py NEWS.csv FOLDER

NEWS.csv holds a label and text in each row, as AG News does. This needs the `huggingface` extra, and downloads the
encoder (90 MB) from Hugging Face.
"""

import sys
from pathlib import Path

import fedunlearn

HEADLINES = ["United win the cup with a late goal", "Shares fall as the bank cuts its profit forecast"]


def main(news: Path, folder: Path) -> None:
    run = fedunlearn.train(
        Path(__file__).with_name("experiment.toml"), out=folder / "run", settings={"data.source": news}
    )

    receipt = run.forget("3")
    print(f"Receipt {receipt.id}: {receipt.method}, {receipt.guarantee}, {receipt.seconds:.1f} s")

    run.predict(HEADLINES, out=folder / "predictions.csv")
    print((folder / "predictions.csv").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
