"""Fetch two ONNX models and make samples for them, for `benchmarks/models_onnx.py`.

    python benchmarks/models_fetch.py FOLDER

It needs packages that Ensue does not: timm, onnxscript, tokenizers 1, scikit-image and scikit-learn.
"""

import random
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Padding, Tokenizer, Truncation

ENCODER = "Xenova/all-MiniLM-L6-v2"
SAMPLES = 800
TOKENS = 48
SIDE = 224
PHOTOS = {
    "skimage.data": [
        "astronaut.png",
        "camera.png",
        "chelsea.png",
        "coffee.png",
        "coins.png",
        "ihc.png",
        "motorcycle_left.png",
        "rocket.jpg",
    ],
    "sklearn.datasets.images": ["china.jpg", "flower.jpg"],
}


def encoder(folder):
    """The samples are sentences of Python's language reference, padded to one length."""
    shutil.copyfile(hf_hub_download(ENCODER, "onnx/model.onnx"), folder / "minilm.onnx")
    shutil.copyfile(hf_hub_download(ENCODER, "onnx/model_quantized.onnx"), folder / "minilm-dynamic.onnx")
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z0-9 ,;'\"()-]{30,250}\.", text)))
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.truncation = Truncation(max_length=TOKENS)
    tokenizer.padding = Padding(length=TOKENS)
    encoded = list(map(tokenizer.compile().encode, random.Random(0).sample(sentences, SAMPLES)))
    np.savez(
        folder / "minilm.npz",
        input_ids=[one.ids for one in encoded],
        attention_mask=[one.attention_mask for one in encoded],
        token_type_ids=[one.type_ids for one in encoded],
    )


def classifier(folder):
    """The samples are square crops of photographs, from half of the shorter side to all of it, normalised for timm."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, SIDE, SIDE),),
        folder / "resnet18.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
    )
    photos = [Image.open(files(package) / name).convert("RGB") for package, names in PHOTOS.items() for name in names]
    pick = random.Random(0)
    crops = []
    for _ in range(SAMPLES):
        photo = pick.choice(photos)
        side = pick.randint(min(photo.size) // 2, min(photo.size))
        left, top = pick.randint(0, photo.width - side), pick.randint(0, photo.height - side)
        crops.append(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    mean, deviation = (np.float32(model.pretrained_cfg[name]) for name in ("mean", "std"))
    images = (np.array(crops, np.float32) / 255 - mean) / deviation
    np.savez(folder / "resnet18.npz", image=np.ascontiguousarray(images.transpose(0, 3, 1, 2)))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    encoder(target)
    classifier(target)
