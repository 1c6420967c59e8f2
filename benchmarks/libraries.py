"""Times `pumice.accelerate` through the calls of the libraries around a model, and checks them.

docs/performance.md describes the method. Exits with 1 if any result is wrong.
"""

import argparse
import copy
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from against_pytorch import error_of

import pumice
import pumice.backend
from pumice.report.timing import median_ms
from pumice.sweep.comparison import HALF_TOLERANCE

PEER = "cuda" if torch.cuda.is_available() else "cpu"
PEER_DTYPE = torch.float16 if PEER == "cuda" else torch.float32


def memory_in_use() -> tuple[int, int]:
    """The bytes of this process, and of the whole GPU if CUDA can tell."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    free, total = torch.cuda.mem_get_info() if PEER == "cuda" else (0, 0)
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE"), total - free


class Bench:
    def __init__(self, settings: argparse.Namespace, folder: Path) -> None:
        self.seconds, self.folder = settings.seconds, folder
        self.options = {"device": settings.device, "compute_units": "gpu_only", "precision": "fp16"}
        self.is_right = True

    def pretrained(self, model: Any) -> Any:
        """With its weights in a mapped file, as a download's are."""
        model.save_pretrained(folder := self.folder / type(model).__name__)
        return type(model).from_pretrained(folder)

    def check(self, name: str, results: Any, expected: Any) -> None:
        if not (error := error_of(results, expected)) <= HALF_TOLERANCE:
            print(f"WRONG: {name} has an error of {error:.1e}", file=sys.stderr)
            self.is_right = False

    def compare(self, name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
        times = [median_ms(call, self.seconds) for call in (ours, theirs)]
        graphs = len(pumice.backend.report().to_dict()["graphs"])
        print(
            f"| {name} | {times[0]:.3f} | {times[1]:.3f} | {times[0] / times[1]:.2f} | {graphs} |"
        )

    def first(self, name: str, call: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), call()
        print(f"{name}: the first call took {time.perf_counter() - start:.1f} s", file=sys.stderr)
        return result

    def one_call(self, name: str, model: Any, inputs: dict[str, Any]) -> None:
        model = self.pretrained(model)
        expected = model(**inputs)[0]
        compiled = pumice.compile(model, (), inputs, **self.options)
        pumice.accelerate(model, **self.options)
        self.check(name, self.first(name, lambda: model(**inputs))[0], expected)
        calls = (lambda: model(**inputs)), (lambda: compiled(**inputs))
        self.compare(f"{name}, over `pumice.compile`", *calls)

    def resnet(self) -> None:
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        self.one_call("ResNet-50", model, {"pixel_values": torch.randn(1, 3, 224, 224)})

    def bert(self) -> None:
        tokens = torch.randint(30000, (1, 128))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        self.one_call("BERT-base", hf.BertModel(hf.BertConfig()), inputs)

    def encode(self) -> None:
        from sentence_transformers import SentenceTransformer

        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(30517))]
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        hf.BertModel(hf.BertConfig(**sizes)).save_pretrained(folder := self.folder / "minilm")
        hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
        model = SentenceTransformer(str(folder), device="cpu")
        peer = SentenceTransformer(str(folder), device=PEER).to(PEER_DTYPE)
        draw = random.Random(0)
        sentences = [" ".join(draw.choices(words[5:], k=draw.randint(3, 60))) for _ in range(256)]
        expected = model.encode(sentences, convert_to_tensor=True)
        pumice.accelerate(model, **self.options)
        self.check("encode", self.first("encode", lambda: model.encode(sentences)), expected)
        self.compare(
            "`encode` of 256 sentences",
            lambda: model.encode(sentences),
            lambda: peer.encode(sentences),
        )
        self.compare(
            "`encode` of 32, one at a time",
            lambda: [model.encode(each) for each in sentences[:32]],
            lambda: [peer.encode(each) for each in sentences[:32]],
        )

    def generating(self, name: str, model: Any) -> None:
        model = self.pretrained(model)
        peer = copy.deepcopy(model).to(PEER, PEER_DTYPE)
        reference = copy.deepcopy(model).to(PEER, torch.float32)
        prompt = torch.randint(5, 30000, (1, 32))

        def generate(model: Any, count: int = 64, **settings: Any) -> Any:
            lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
            return model.generate(prompt.to(model.device), do_sample=False, **lengths, **settings)

        pumice.accelerate(model, **self.options)
        self.first(name, lambda: generate(model, 1))
        before = memory_in_use()
        ours = self.first(
            name, lambda: generate(model, return_dict_in_generate=True, output_logits=True)
        )
        size = sum(weight.nbytes for weight in model.parameters())
        host, device = ((b - a) / size for a, b in zip(before, memory_in_use(), strict=True))
        print(
            f"{name}: growth over the weights, {host:.2f} here and {device:.2f} on the GPU",
            file=sys.stderr,
        )
        # Near ties would send the two on different paths, so the reference is given our tokens.
        expected = reference(ours.sequences.to(PEER)).logits[0, prompt.shape[1] - 1 : -1]
        self.check(name, torch.cat(ours.logits), expected.cpu())
        self.compare(
            f"`generate` of 64 tokens, {name}", lambda: generate(model), lambda: generate(peer)
        )

    def distilgpt2(self) -> None:
        self.generating("distilgpt2", hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)))

    def smollm(self) -> None:
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = hf.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes, **heads)
        self.generating("SmolLM2-135M", hf.LlamaForCausalLM(config))

    def diffusion(self) -> None:
        import diffusers

        unet = diffusers.UNet2DConditionModel(
            sample_size=64,
            block_out_channels=(320, 640, 1280),
            down_block_types=("CrossAttnDownBlock2D",) * 3,
            mid_block_type=None,
            up_block_types=("CrossAttnUpBlock2D",) * 3,
            layers_per_block=1,
            cross_attention_dim=768,
        ).eval()
        latents, (wanted, unwanted) = torch.randn(1, 4, 64, 64), torch.randn(2, 1, 77, 768)

        def loop_of(unet: Any) -> Callable[[], Any]:
            scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
            parts = dict.fromkeys(
                ["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"]
            )
            pipeline = diffusers.StableDiffusionPipeline(
                unet=unet, scheduler=scheduler, requires_safety_checker=False, **parts
            )
            pipeline.set_progress_bar_config(disable=True)
            given = {
                "latents": latents,
                "prompt_embeds": wanted,
                "negative_prompt_embeds": unwanted,
            }
            given = {name: x.to(unet.device, unet.dtype) for name, x in given.items()}
            settings = {"num_inference_steps": 20, "output_type": "latent"}
            return lambda: pipeline(**given, **settings).images.float().cpu()

        expected = loop_of(copy.deepcopy(unet).to(PEER))()
        peer = loop_of(copy.deepcopy(unet).to(PEER, PEER_DTYPE))
        ours = loop_of(pumice.accelerate(unet, **self.options))
        self.check("diffusion", self.first("diffusion", ours), expected)
        self.compare("20 steps of a small Stable Diffusion", ours, peer)


def main() -> int:
    parts = ["resnet", "bert", "encode", "distilgpt2", "smollm", "diffusion"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", help="a Vulkan device's index or name")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each figure")
    settings = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # The references are in float32.
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(settings, Path(folder))
        print("| Call | Pumice, ms | Beside | Ratio | Graphs |\n|---|--:|--:|--:|--:|")
        for part in settings.parts:
            torch.manual_seed(0)
            torch.compiler.reset()
            getattr(bench, part)()
    return 0 if bench.is_right else 1


if __name__ == "__main__":
    sys.exit(main())
