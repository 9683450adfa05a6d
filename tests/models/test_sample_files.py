"""Images, sounds, tables and random values as samples. The models pass their input through."""

import numpy as np
import pytest
import soundfile
from models.toy import cnn, normal
from models.toy_onnx import Net, attention
from models.verbs import compare, quantize, run
from PIL import Image

from ensue.errors import Mistake
from ensue.models.options import RandomSamples

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), dtype="uint8")
TABLE = np.array([[1.5, -2, 3000], [0.25, 5, 6]])


@pytest.fixture
def echo(tmp_path):
    def build(*shape, dtype="float32"):
        net = Net()
        return net.save(tmp_path / "echo.onnx", net.op("Cast", "y", net.input("x", shape, dtype), to=1))

    return build


@pytest.fixture
def photos(tmp_path):
    for name, pixels in zip(["cat/a.png", "cat/b.BMP", "dog/a.png"], PIXELS, strict=True):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    (tmp_path / "photos/._a.png").write_text("left by macOS")
    return tmp_path / "photos"


def test_images_get_the_stated_scale_and_the_models_layout(echo, photos):
    np.testing.assert_allclose(run(echo(1, 6, 8, 3), photos, scale="signed"), PIXELS / 127.5 - 1, atol=1e-6)
    np.testing.assert_array_equal(run(echo(2, 6, 8, 3, dtype="uint8"), photos, bgr=True), PIXELS[..., ::-1])
    expected = ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    model = echo("batch", 3, "height", "width")
    np.testing.assert_allclose(run(model, photos, scale="imagenet"), expected, atol=1e-5)
    spelled = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    np.testing.assert_allclose(run(model, photos, scale="unit", **spelled), expected, atol=1e-5)
    assert run(model, photos, scale="raw", size=(4, 5)).shape == (3, 3, 4, 5)


def test_images_are_cropped_turned_upright_and_brought_to_eight_bits(echo, photos, tmp_path):
    np.testing.assert_array_equal(run(echo(1, 6, 6, 3), photos, scale="raw"), PIXELS[:, :, 1:7])
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(run(echo(1, 6, 8, 3), tmp_path / "turned.png", scale="raw"), PIXELS[:1])
    Image.fromarray(PIXELS[0, ..., 0].astype("uint16") * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(run(echo(1, 6, 8), tmp_path / "deep.png", scale="raw"), PIXELS[:1, ..., 0])


def test_what_is_unclear_or_broken_about_images_is_named(echo, photos):
    with pytest.raises(Mistake, match="Say which pixel values"):
        run(echo(1, 6, 8, 3), photos)
    with pytest.raises(Mistake, match="Give --layout"):
        run(echo(1, 3, 8, 3), photos, scale="raw")
    with pytest.raises(Mistake, match="not the shape of an image"):
        run(echo(1, 48), photos, scale="raw")
    with pytest.raises(Mistake, match="--rate does not apply"):
        run(echo(1, 6, 8, 3), photos, scale="raw", rate=8000)
    (photos / "phone.heic").touch()
    assert "phone.heic" in run(echo(1, 6, 8, 3), photos, scale="raw", report=True)["warnings"][0]
    (photos / "dog/a.png").write_bytes((photos / "dog/a.png").read_bytes()[:90])
    with pytest.raises(Mistake, match="Cannot read the image .*dog/a.png"):
        run(echo(1, 6, 8, 3), photos, scale="raw")


def test_sounds_are_mixed_down_resampled_and_brought_to_the_inputs_length(echo, tmp_path):
    def tone(rate, seconds):
        return np.sin(2 * np.pi * 200 * np.arange(int(rate * seconds)) / rate) / 2

    (folder := tmp_path / "sounds").mkdir()
    soundfile.write(folder / "a.wav", tone(8000, 0.05), 8000, "PCM_16")
    assert run(echo("batch", "length"), folder).shape == (1, 400)
    assert run(echo(1, 400, dtype="int16"), folder).max() == pytest.approx(16384, abs=1)
    soundfile.write(folder / "b.wav", np.stack([2 * tone(44100, 0.2), 0 * tone(44100, 0.2)], 1), 44100, "PCM_24")
    with pytest.raises(Mistake, match="b.wav is at 44100 Hz.*--rate"):
        run(echo(1, 800), folder)

    short, long = run(echo(1, 800), folder, rate=8000)

    np.testing.assert_allclose(short, np.pad(tone(8000, 0.05), (0, 400)), atol=1e-4)
    np.testing.assert_allclose(long[50:], tone(8000, 0.1)[50:], atol=2e-3)
    with pytest.raises(Mistake, match="spectrogram"):
        run(echo(1, 49, 10, 1), folder)
    (folder / "a.wav").write_text("no sound")
    with pytest.raises(Mistake, match="Cannot read the sound .*a.wav"):
        run(echo(1, 800), folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3000\n0.25,5,6",
        'größe,b,"c, d"\r\n1.5, -2, 3e3\r\n\r\n"0.25",5,6,\r\n,,\r\n',
        "Sensor log,2024\n\na;b;c\n1,5;-2;3000\n0,25;5;6\n".replace(",2024", ";2024"),
        ",0,1,2\n0,1.5,-2,3000\n1,0.25,5,6\n",
        "# a b c\n1.5  -2 3000\n0.25 5 6\n",
        "a\tb\tc\n1.5\t-2\t3000\n.25\t+5\t6.\n",
    ],
)
def test_a_table_gives_the_same_samples_however_it_was_saved(echo, tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(run(echo("batch", 3), tmp_path / "t.csv"), TABLE)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,b,c,label\n1,2,3,0\n", r"takes 3 values .* 4 columns \(a, b, c, label\).*--columns"),
        ("a,b,c\n1,2,3\n4,,6\n", "line 3, column b is empty"),
        ("1,N/A,3\n4,5,6\n", "line 1, column 2 holds 'N/A'"),
        ("a,b,c\n1,2,3\n4,5,nan\n", "line 3 has NaN"),
        ('a,b,c\n1,2,"3,000"\n', "'3,000', where it is unclear"),
        ("a;b;c\n1,5;2;3.000\n", "'3.000', where it is unclear"),
        ("1,2,3\n1,2,3\n1,2,3,000\n", "line 3 has 4 values"),
        (",a,b,c\n0,1,2,3\nTotal,1,2,3\n", "line 3 is a total"),
        ("a,b,c\n", "no samples"),
        ("", "no samples"),
    ],
)
def test_what_is_unclear_or_broken_in_a_table_is_named(echo, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(Mistake, match=message):
        run(echo("batch", 3), tmp_path / "t.csv")


def test_columns_are_chosen_or_matched_to_inputs_by_name(echo, tmp_path):
    (table := tmp_path / "t.csv").write_text("id,A,b,c,label\nx1,1.5,-2,3000,cat\nx2,0.25,5,6,dog\n")
    for columns in (("a:c",), ("2", "b", "4")):
        np.testing.assert_array_equal(run(echo("batch", 3), table, columns=columns), TABLE)
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.op("Sub", "y", net.input("c", ["n", 1]), net.input("a", ["n", 1])))
    assert run(model, table).tolist() == [[2998.5], [5.75]]


def test_random_samples_suit_every_kind_of_input(tmp_path):
    model = attention(tmp_path / "m.onnx")
    assert run(model, RandomSamples(3), size=(5,)).shape == (3, 5, 32)
    rough = quantize(cnn(tmp_path / "m.tflite"), normal(4, 8, 8, 3), io="int8")
    first, again = run(rough, RandomSamples(2)), run(rough, RandomSamples(2))
    assert np.array_equal(first, again) and not np.array_equal(*first)


@pytest.mark.parametrize(
    "factor, on_float, on_grid", [(1, "", ""), (255, "too large", "cut off"), (1 / 255, "too small", "little")]
)
def test_samples_in_the_wrong_range_get_a_warning(tmp_path, factor, on_float, on_grid):
    model, x = cnn(tmp_path / "m.tflite"), normal(8, 8, 8, 3)
    rough = quantize(model, x)
    reports = [
        (run(model, x * factor, report=True), on_float),
        (quantize(model, x * factor, "other.tflite", report=True), on_float),
        (run(rough, x * factor, report=True), on_grid),
        (compare(model, rough, x * factor), on_grid),
    ]
    for report, words in reports:
        assert words in report["warnings"][0] if words else report["warnings"] == []
