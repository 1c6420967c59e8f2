"""Checks that greedy float32 text from pretrained decoders is transformers', token for token."""

import argparse
import sys

import torch
import transformers

from pumice import llm

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--devices", nargs="+", default=["cpu", "0"], help="cpu, or Vulkan devices")
    parser.add_argument("--prompt", default="Write a long story about a rock that floats.")
    parser.add_argument("--tokens", type=int, default=64)
    settings = parser.parse_args()
    all_equal = True
    for name in settings.models:
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        for device in settings.devices:
            units = "cpu_only" if device == "cpu" else "gpu_only"
            model = llm.load(name, device=device, compute_units=units)
            ours = model.stream(settings.prompt, max_new_tokens=settings.tokens)
            text = "".join(ours)
            prompt = torch.tensor([ours.prompt_tokens])
            theirs = module.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=settings.tokens,
                do_sample=False,
                repetition_penalty=1.0,
            )[0, prompt.numel() :].tolist()
            is_equal = ours.tokens == theirs
            all_equal &= is_equal
            print(
                f"{name} on {model.model.device}: {len(ours.tokens)} tokens, "
                f"{'equal' if is_equal else 'DIFFERENT'}, {ours.tokens_per_second:.1f} a second\n"
                f"  {text!r}",
                flush=True,
            )
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
