import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from fedunlearn import NotFound, Refused
from fedunlearn.data import encoding, files
from fedunlearn.settings.data import Data


@pytest.fixture
def save(tmp_path):
    def save(name, shade=100, mode="L", size=(12, 10)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, shade).convert(mode).save(tmp_path / name)
        return tmp_path / name

    return save


def test_mixed_sizes_modes_and_suffixes_load_as_one_shape(save, load, write, tmp_path):
    for name, mode in {"a.png": "L", "b.JPG": "RGB", "c.PNG": "RGBA", "d.gif": "P", "e.jpeg": "CMYK"}.items():
        save(f"pets/cat/{name}", mode=mode)
    save("pets/dog/f.bmp", size=(300, 70))
    Image.fromarray(np.full((10, 12), 100 * 257, np.uint16)).save(tmp_path / "pets/dog/g.png")
    for clutter in ("Thumbs.db", "cat/.DS_Store", "cat/._a.png", "README.md", "__MACOSX/cat/a.png", "metadata.csv"):
        write(f"pets/{clutter}", "junk")
    schema, rows = load(tmp_path / "pets")
    assert (schema.classes, schema.shape) == (("cat", "dog"), (3, 10, 12))
    assert rows["0"].y.tolist() == [0] * 5 + [1] * 2
    assert (rows["0"].x - 100 / 255).abs().max() < 0.01


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_photo_is_turned_upright(suffix, save, load, tmp_path):
    upright, exif = Image.fromarray(np.arange(120, dtype=np.uint8).reshape(10, 12)), Image.Exif()
    exif[0x0112] = 6
    upright.save(save("all/a/1.png"))
    upright.transpose(Image.Transpose.ROTATE_90).save(save(f"all/b/2.{suffix}"), exif=exif)
    x = load(tmp_path / "all")[1]["0"].x
    assert torch.equal(x[0], x[1])


def test_a_record_id_is_the_file_s_name_or_its_path_where_that_is_not_unique(save, load, tmp_path):
    for name in ("cat/1.png", "cat/tom.png", "dog/1.png"):
        save(f"all/{name}")
    assert load(tmp_path / "all")[1]["0"].ids.tolist() == ["cat/1.png", "tom.png", "dog/1.png"]


@pytest.mark.parametrize(
    ("parents", "clients"),
    [
        ([""], {"0": 2}),
        (["train", "test"], {"0": 2}),
        (["leeds", "lyon"], {"leeds": 2, "lyon": 2}),
        (["leeds/train", "leeds/test", "lyon"], {"leeds": 2, "lyon": 2}),
    ],
)
def test_the_depth_of_the_folders_tells_classes_splits_and_clients_apart(parents, clients, save, load, tmp_path):
    for parent in parents:
        save(f"all/{parent}/cat/a.png")
        save(f"all/{parent}/dog/b.png")
    schema, rows = load(tmp_path / "all")
    assert schema.classes == ("cat", "dog")
    assert {client: len(own) for client, own in rows.items()} == clients


def test_a_broken_image_is_refused_by_name(save, load, tmp_path):
    save("all/cat/a.png")
    broken = save("all/dog/b.png", size=(200, 200))
    broken.write_bytes(broken.read_bytes()[:60])
    with pytest.raises(Refused, match=r"b\.png cannot be read as an image"):
        load(tmp_path / "all")


def test_predict_treats_folders_files_parquet_and_arrays_alike(save, train, tmp_path):
    for number in range(40):
        save(
            f"all/{'ab'[number // 20]}/{('dark', 'light')[number % 2]}/{number}.png", 200 * (number % 2) + number, "RGB"
        )
    run = train(data__source=tmp_path / "all", data__test_share=0)
    new = [save("new/x.png", 10, "RGB"), save("new/y.png", 230, "RGB")]
    pq.write_table(pa.table({"img": [{"bytes": p.read_bytes(), "path": None} for p in new]}), tmp_path / "new.parquet")
    wanted = run.predict(tmp_path / "new", out=tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.split(",")[:2] for line in lines] == [["id", "prediction"], ["x.png", "dark"], ["y.png", "light"]]
    assert np.array_equal(run.predict(tmp_path / "new.parquet"), wanted)
    assert np.array_equal(run.predict(np.stack([Image.open(io.BytesIO(p.read_bytes())) for p in new])), wanted)
    assert np.allclose(run.predict(save("big.jpg", 230, size=(400, 300))), wanted[1:], atol=0.01)
    with pytest.raises(NotFound, match=r'no row "25\.png"'):
        run.forget("a", samples=["25.png"])
    assert run.forget("b", samples=["25.png"]).state == "done"


def test_a_table_of_file_names_and_labels_is_read_as_images(save, load, write):
    save("set/pics/a.png", 0)
    save("set/pics/b.png", 255)
    rows = load(write("set/metadata.csv", "file_name,label\npics/b.png,day\npics/a.png,night\n"))[1]["0"]
    assert (rows.x.mean((1, 2, 3)).tolist(), rows.y.tolist()) == ([1, 0], [0, 1])
    with pytest.raises(Refused, match=r"gone\.png cannot be read"):
        load(write("set/metadata.csv", "file_name,label\npics/b.png,day\ngone.png,night\n"))


@pytest.mark.parametrize(
    ("settings", "shape"),
    [({}, (1, 48, 64)), ({"model": "own:net"}, (1, 192, 256)), ({"shape": "20,30,3"}, (20, 30, 3))],
)
def test_photos_are_shrunk_to_suit_the_model_or_to_the_stated_shape(settings, shape, save, load, tmp_path):
    for name in ("cat/a.jpg", "dog/b.jpg"):
        save(f"all/{name}", size=(2000, 1500))
    assert load(tmp_path / "all", **settings)[1]["0"].x.shape == (2, *shape)


RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


@pytest.fixture
def ramps(save, tmp_path):
    def ramps(suffix, dtype, black, white):
        for label in "ab":
            Image.fromarray((black + RAMP * (white - black)).astype(dtype)).save(save(f"all/{label}/1.{suffix}"))
        return tmp_path / "all"

    return ramps


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white", "stated"),
    [
        ("png", "u2", 0, 65535, False),
        ("pgm", "u2", 0, 65535, False),
        ("tif", ">u2", 0, 65535, False),
        ("tif", "f4", 0, 1, False),
        ("png", "u2", 0, 4095, True),
        ("tif", "f4", -1000, 3000, True),
        ("tif", "i4", -1024, 3071, True),
        ("tif", "i4", 0, 2**30, True),
    ],
)
def test_a_deep_image_keeps_its_levels_or_is_refused_until_its_range_is_stated(
    suffix, dtype, black, white, stated, ramps, load
):
    folder, settings = ramps(suffix, dtype, black, white), {"pixel_range": f"{black},{white}"} if stated else {}
    if stated:
        with pytest.raises(Refused, match=r"data\.pixel-range"):
            load(folder)
    x = load(folder, **settings)[1]["0"].x[0, 0]
    assert len(x.unique()) == 1024 and np.allclose(x, RAMP, atol=1 / 4000)
    assert load(folder, shape="3,16,16", **settings)[1]["0"].x.mean() == pytest.approx(0.5, abs=1e-3)


def test_deep_and_8_bit_images_share_a_scale(ramps, save, load):
    folder = ramps("png", "u2", 0, 4095)
    save("all/a/0.png", 51)
    save("all/b/2.png", 51)
    assert load(folder, pixel_range="0,4095")[1]["0"].x.mean((1, 2, 3)).tolist() == pytest.approx(
        [0.2, 0.5, 0.5, 0.2], abs=1e-3
    )


def test_an_image_that_is_not_finite_and_a_range_that_is_none_are_refused(ramps, load):
    with pytest.raises(Refused, match=r"1\.tif is an image with a pixel that is not a finite number"):
        load(ramps("tif", "f4", 0, np.nan))
    with pytest.raises(Refused, match="black and then a greater one for white"):
        load("digits", pixel_range="4095")


def test_12_bits_in_a_16_bit_colour_image_are_refused(save, load, tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + struct.pack(">3H", 4095, 2000, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    for label in "ab":
        save(f"all/{label}/1.png").write_bytes(png)
    with pytest.raises(Refused, match="Save them with 8 bits"):
        load(tmp_path / "all")


def test_an_older_run_reads_16_bit_images_as_it_did(ramps, load):
    schema = load(folder := ramps("png", "u2", 0, 65535))[0].model_copy(update={"encoder_version": 2})
    x = encoding.features(files.read(folder, Data()).rows, schema)
    assert np.array_equal((x[0, 0] * 255).round(), (RAMP * 65535).astype("u2") >> 8)
