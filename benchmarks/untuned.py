"""Shapes beside the headline rows: from real networks, past tile edges, and at random."""

import random

from jax_devops.core.samples import Sample, unary
from jax_devops.ops.attention import attention_sample
from jax_devops.ops.conv import conv_sample
from jax_devops.ops.gemm import gemm_sample

NETWORKS = [
    # MobileNetV2.
    conv_sample((1, 3, 224, 224), 32, 3, stride=2),
    conv_sample((1, 96, 112, 112), 96, 3, stride=2, groups=96),
    conv_sample((1, 24, 56, 56), 144, 1),
    conv_sample((4, 576, 14, 14), 576, 3, groups=576),
    conv_sample((1, 960, 7, 7), 160, 1),
    # ResNeXt-50 and ResNet-18.
    conv_sample((2, 128, 56, 56), 128, 3, groups=32),
    conv_sample((2, 512, 14, 14), 512, 3, groups=32),
    conv_sample((1, 64, 56, 56), 128, 3, stride=2),
    conv_sample((1, 512, 7, 7), 512, 3),
    # ViT-B/16 and ViT-H/14.
    conv_sample((1, 3, 224, 224), 768, 16, stride=16, padding=0),
    gemm_sample(197, 768, 2304),
    attention_sample(12, 197, 197, 64),
    attention_sample(16, 257, 257, 80),
    # Whisper tiny: its encoder, and a decoding step.
    gemm_sample(1500, 384, 1536),
    attention_sample(6, 1500, 1500, 64),
    attention_sample(6, 1, 1500, 64),
    # Decoding in small batches.
    gemm_sample(4, 2048, 5632),
    gemm_sample(16, 768, 3072),
    gemm_sample(1, 768, 50257, trans_b=True),
    attention_sample(32, 1, 1000, 64, batch=4, kv_heads=4),
    unary("softmax", 4, 50257),
]

EDGES = [
    gemm_sample(257, 257, 257),
    gemm_sample(1025, 65, 1025),
    attention_sample(8, 129, 129, 65, causal=True),
    conv_sample((4, 65, 29, 29), 65, 3),
    conv_sample((4, 64, 28, 28), 64, 3, groups=32),
    unary("softmax", 100_000, 10),
    unary("softmax", 1, 1_000_003),
    unary("softmax", 16, 21, 4097, axis=1),
]


def at_random(seed: int, each: int = 3) -> list[Sample]:
    rng = random.Random(seed)

    def odd(low: int, high: int) -> int:
        """Spread evenly over the orders of magnitude."""
        return int(low * (high / low) ** rng.random()) | 1

    cases = []
    for _ in range(each):
        side, length = odd(10, 70), odd(60, 900)
        image = (rng.randint(1, 4), odd(8, 160), side, side + 2)
        cases += [
            gemm_sample(odd(20, 1000), odd(100, 1500), odd(100, 1500)),
            conv_sample(
                image, odd(16, 160), rng.choice([1, 3, 3, 5]), stride=rng.choice([1, 1, 2])
            ),
            attention_sample(odd(2, 12), length, length, odd(24, 128), causal=rng.random() < 0.5),
            unary("softmax", odd(100, 1000), odd(20, 4000)),
        ]
    return sorted(cases, key=lambda case: case.op)
