"""Continues a text with pretrained distilgpt2, on jax_devops's attention and gemm."""

import argparse
import functools

import gpt2
import hub
import jax.numpy as jnp
import timing
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_devops as jd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=24, help="how many to write")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="hub repository or folder with model.safetensors and tokenizer.json",
    )
    args = parser.parse_args()

    tokenizer = hub.load(
        args.model, "tokenizer.json", lambda path: Tokenizer.from_file(path).compile()
    )
    weights = hub.load(
        args.model, "model.safetensors", lambda path: gpt2.from_checkpoint(load_file(path))
    )
    prompt = list(tokenizer.encode(args.prompt).ids)
    context = len(weights["wpe.weight"])
    if not prompt or not 1 <= args.tokens <= context - len(prompt):
        raise SystemExit(
            "the prompt and --tokens must each be at least 1 token "
            f"and together at most {context}, got {len(prompt)} and {args.tokens}"
        )

    def run(ops: gpt2.Ops) -> tuple[list[int], float]:
        tokens, ms = timing.timed(
            functools.partial(gpt2.greedy, ops, count=args.tokens), weights, jnp.array(prompt)
        )
        return tokens.tolist(), ms

    try:
        ours, our_ms = run(gpt2.OURS)
    except jd.BackendError as error:
        raise SystemExit(str(error)) from None
    plain, plain_ms = run(gpt2.PLAIN)
    print(tokenizer.decode(prompt + ours))
    print(timing.describe_backend())
    print(f"jax_devops {our_ms:.0f} ms, plain JAX {plain_ms:.0f} ms")
    print(f"tokens equal plain JAX's: {ours == plain}")


if __name__ == "__main__":
    main()
