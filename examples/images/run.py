"""Three offices train on their own folders of images. One image and one office are then forgotten.

    python examples/images/run.py FOLDER

The images are scikit-learn's handwritten digits (Alpaydin and Kaynak), and are written to FOLDER first.
"""

import shutil
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

import fedunlearn

OFFICES = ("leeds", "lyon", "porto")
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NEW = 100


def write_images(folder: Path) -> None:
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        office = OFFICES[number % len(OFFICES)]
        image = Image.fromarray((pixels * 15).astype("uint8"))
        if office == "porto":  # its scanner saves larger files, in colour
            image = image.resize((16, 16), Image.Resampling.NEAREST).convert("RGB")
        place = folder / "new" if number < NEW else folder / "scans" / office / NAMES[digit]
        place.mkdir(parents=True, exist_ok=True)
        image.save(place / f"{number:04}.png")


def main(folder: Path) -> None:
    write_images(folder)
    run = fedunlearn.train(shutil.copy(Path(__file__).with_name("experiment.toml"), folder), out=folder / "run")

    for receipt in (run.forget("leeds", samples=["0300.png"]), run.forget("lyon")):
        print(f"Receipt {receipt.id}: {receipt.method}, {receipt.guarantee}, {receipt.seconds:.1f} s")

    run.predict(folder / "new", out=folder / "predictions.csv")
    print(f"Each new image's class is in {folder / 'predictions.csv'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
