"""Names what photos show, with a pretrained ResNet-18 on jax_devops's kernels."""

import argparse
import json
from pathlib import Path

import hub
import jax
import jax.numpy as jnp
import numpy as np
import photos
import resnet
import timing
from jax import Array
from safetensors.numpy import load_file

import jax_devops as jd


def read_labels(path: str) -> list[str]:
    names = json.loads(Path(path).read_text())["id2label"]
    return [names[str(index)] for index in range(1000)]


def ours(weights: resnet.Weights, image: Array) -> tuple[Array, Array]:
    logits = resnet.logits(weights, image)
    return logits, jd.softmax(logits)


def plain(weights: resnet.Weights, image: Array) -> tuple[Array, Array]:
    logits = resnet.plain_logits(weights, image)
    return logits, jax.nn.softmax(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", metavar="PHOTO", help="default: scikit-image's cat")
    parser.add_argument(
        "--model",
        default="timm/resnet18.a1_in1k",
        help="hub repository or folder with model.safetensors",
    )
    parser.add_argument(
        "--labels",
        default="microsoft/resnet-50",
        help="hub repository or folder whose config.json has id2label",
    )
    args = parser.parse_args()

    paths = args.photos or [photos.cat()]
    images = jnp.asarray(np.stack([photos.load(path) for path in paths]))
    weights = hub.load(
        args.model, "model.safetensors", lambda path: resnet.from_checkpoint(load_file(path))
    )
    labels = hub.load(args.labels, "config.json", read_labels)

    try:
        (logits, shares), our_ms = timing.timed(jax.vmap(ours, (None, 0)), weights, images)
    except jd.BackendError as error:
        raise SystemExit(str(error)) from None
    (expected, _), plain_ms = timing.timed(jax.vmap(plain, (None, 0)), weights, images)

    for path, row in zip(paths, np.asarray(shares), strict=True):
        print(Path(path).name)
        for index in np.argsort(-row)[:5]:
            print(f"  {row[index]:6.1%}  {labels[index]}")
    print(timing.describe_backend())
    print(f"jax_devops {our_ms:.1f} ms, plain JAX {plain_ms:.1f} ms")
    print(f"largest difference in logits: {float(jnp.abs(logits - expected).max()):.1e}")


if __name__ == "__main__":
    main()
