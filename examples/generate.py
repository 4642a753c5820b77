"""Answers a prompt, with a pretrained Llama-style model in plain JAX and `jd.freeze`."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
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

# Perplexity is measured on the start of a text, in windows of this many tokens.
WINDOW, WINDOWS = 512, 8
# The default text, which comes with Python: these sections of its language reference.
TOPICS = "objects", "execmodel", "exceptions", "types"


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


def perplexity(surprise: Callable[..., Any], tokens: list[int]) -> float:
    windows = (tokens[start : start + WINDOW + 1] for start in range(0, len(tokens) - 1, WINDOW))
    each = [np.ravel(surprise(np.array([window], np.int32))) for window in windows]
    return float(np.exp(np.concatenate(each).mean()))


def read_text(path: Path | None) -> str:
    try:
        return path.read_text("utf-8-sig") if path else "\n".join(topics[name] for name in TOPICS)
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None


def describe(name: str, tokens: list[int], ms: float) -> str:
    return f"{name}: {len(tokens)} tokens in {ms:.0f} ms, {1e3 * len(tokens) / ms:.1f} a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to write")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="hub repository or folder with model.safetensors, its config and its tokenizer",
    )
    parser.add_argument("--bits", type=int, choices=(8, 4), help="quantize the weights")
    parser.add_argument(
        "--text", type=Path, help="for the perplexity with --bits (default: Python's reference)"
    )
    args = parser.parse_args()
    if args.text and not args.bits:
        parser.error("--text needs --bits")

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
    scored = []
    if args.bits:
        scored = list(tokenizer.encode(read_text(args.text)).ids)[: WINDOW * WINDOWS + 1]
        if len(scored) < 2:
            raise SystemExit(f"--text must have at least 2 tokens, got {len(scored)}")
    weights = load("model.safetensors", lambda path: llama.from_checkpoint(config, load_file(path)))
    cache = llama.empty_cache(config, 1, len(prompt) + args.tokens)
    request = cache, prompt, args.tokens, tokenizer.token_to_id(end)

    step = functools.partial(llama.step, config)
    with jax.default_matmul_precision("highest"):  # A GPU would round to 19 bits.
        try:
            run = jd.freeze(step, weights, bits=args.bits)  # The one line.
            ours, our_ms = timing.timed(greedy, run, *request)
        except jd.BackendError as error:
            raise SystemExit(str(error)) from None
        print(tokenizer.decode(ours, skip_special_tokens=True), flush=True)
        plain, plain_ms = timing.timed(greedy, functools.partial(jax.jit(step), weights), *request)
        print(timing.describe_backend())
        print(
            describe(f"jax_devops, {args.bits} bits" if args.bits else "jax_devops", ours, our_ms)
        )
        print(describe("plain JAX", plain, plain_ms))
        print(f"tokens equal plain JAX's: {ours == plain}", flush=True)
        if args.bits:
            print(
                describe(
                    "jax_devops, as stored",
                    *timing.timed(greedy, jd.freeze(step, weights), *request),
                )
            )
            surprise = functools.partial(llama.surprise, config)
            before, after = (
                perplexity(jd.freeze(surprise, weights, bits=bits), scored)
                for bits in (None, args.bits)
            )
            print(f"perplexity of {len(scored)} tokens: {before:.3f}, quantized {after:.3f}")
            print(f"change in perplexity: {after / before - 1:+.2%}")


if __name__ == "__main__":
    main()
