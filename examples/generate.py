"""Answers a prompt, with a pretrained Llama-style model in plain JAX and `jd.freeze`."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hub
import jax
import llama
import numpy as np
import timing
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_devops as jd


def read_json(path: str) -> Any:
    return json.loads(Path(path).read_text())


def read_chat(prompt: str, path: str) -> tuple[str, str]:
    """The prompt as the model was trained to see it, and the token that ends an answer."""
    fields = read_json(path)
    templates = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    text = templates.from_string(fields["chat_template"]).render(
        fields, messages=[{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    return text, fields["eos_token"]


def greedy(
    step: Callable[..., Any], cache: llama.Cache, prompt: list[int], limit: int, end: int | None
) -> list[int]:
    """The likeliest tokens after `prompt`, one at a time."""
    answer: list[int] = []
    new, position = prompt, 0
    while len(answer) < limit and answer[-1:] != [end]:
        logits, cache = step(cache, np.array([new], np.int32), position)
        new, position = [int(np.asarray(logits).argmax())], position + len(new)
        answer += new
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to write")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="hub repository or folder with model.safetensors, its config and its tokenizer",
    )
    args = parser.parse_args()

    load = functools.partial(hub.load, args.model)
    config = load("config.json", lambda path: llama.from_config(read_json(path)))
    tokenizer = load("tokenizer.json", lambda path: Tokenizer.from_file(path).compile())
    text, end = load("tokenizer_config.json", functools.partial(read_chat, args.prompt))
    prompt = list(tokenizer.encode(text, add_special_tokens=False).ids)
    if not 1 <= args.tokens <= config.max_position_embeddings - len(prompt):
        raise SystemExit(
            f"--tokens must be at least 1, and with the prompt's {len(prompt)} "
            f"at most {config.max_position_embeddings}, got {args.tokens}"
        )
    weights = load("model.safetensors", lambda path: llama.from_checkpoint(config, load_file(path)))
    cache = llama.empty_cache(config, 1, len(prompt) + args.tokens)
    request = cache, prompt, args.tokens, tokenizer.token_to_id(end)

    step = functools.partial(llama.step, config)
    with jax.default_matmul_precision("highest"):  # A GPU would round to 19 bits.
        try:
            run = jd.freeze(step, weights)  # The one line.
            ours, our_ms = timing.timed(greedy, run, *request)
        except jd.BackendError as error:
            raise SystemExit(str(error)) from None
        print(tokenizer.decode(ours, skip_special_tokens=True), flush=True)
        plain, plain_ms = timing.timed(greedy, functools.partial(jax.jit(step), weights), *request)
    print(timing.describe_backend())
    print(f"{len(ours)} tokens: jax_devops {our_ms:.0f} ms, plain JAX {plain_ms:.0f} ms")
    print(f"tokens equal plain JAX's: {ours == plain}")


if __name__ == "__main__":
    main()
