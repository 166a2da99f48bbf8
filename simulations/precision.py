"""The cosine of a pretrained backbone's two-point differences in bf16 with those in fp32.

python simulations/precision.py
"""

import numpy as np
import torch
from sklearn.datasets import load_sample_images

from dpzv.models.backbones import Settings, load_backbone
from dpzv.models.backbones.transformers import tokenise
from dpzv.models.custom import seeded
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import trainable
from dpzv.zeroth.layered import LayeredEstimator
from dpzv.zeroth.precision import smoothing_for

RESNET, DISTILBERT = "timm/resnet18.a1_in1k", "distilbert/distilbert-base-uncased"
SIDE, TOKENS, SMOOTHING = 128, 16, 1e-3
TEXTS = [
    "The kettle broke after a week, and nobody answered my letters.",
    "A moving novel, though slow to start.",
    "It does what it says.",
    "The second season is far better than the first.",
]


def differences(settings: Settings, samples: np.ndarray, *steps: float) -> list[torch.Tensor]:
    """Along one direction, at each λ of `steps`."""
    with seeded(0):
        backbone = load_backbone(settings, samples.shape[1:], torch.device("cpu"), "the model")
    rows = torch.from_numpy(samples).flatten(1)
    states, drawn = backbone.prefix(rows), (trainable(backbone), Directions(b"precision"), 1)
    return [
        LayeredEstimator(*drawn, step).probe(0, lambda: backbone(rows, states))[1].flatten()
        for step in steps
    ]


def main() -> None:
    photos = load_sample_images().images
    crops = np.stack([photos[i % 2][50 * i :, 70 * i :][:SIDE, :SIDE] for i in range(4)])
    models = {
        ("resnet18", RESNET): crops.transpose(0, 3, 1, 2).copy(),
        ("text", DISTILBERT): tokenise(DISTILBERT, [TEXTS], TOKENS, "the model"),
    }
    print(f"model, tune: cosine at λ = {SMOOTHING}, and at the λ for bf16")
    for (encoder, name), samples in models.items():
        for tune in "full", "top-k", "lora":
            fp32, bf16 = (
                Settings(encoder, name, tune=tune, precision=precision, image_size=SIDE)
                for precision in ("fp32", "bf16")
            )
            (exact,) = differences(fp32, samples, SMOOTHING)
            rough = differences(bf16, samples, SMOOTHING, smoothing_for(SMOOTHING, "bf16", tune))
            cosines = (f"{torch.cosine_similarity(each, exact, 0):.3f}" for each in rough)
            print(f"{name}, {tune}:", *cosines, flush=True)


if __name__ == "__main__":
    main()
