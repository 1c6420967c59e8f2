"""pumice.accelerate under the libraries' own calls, against the same calls in eager PyTorch."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support import CPU, FP16, GPU, HALF_TOLERANCE, assert_matches, randomize

import pumice
from pumice import backend

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
SENTENCES = ["a b c d e f g", "h", "i j k", "l m n o p q r s t u v w", "x y"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 2, "vocab_size": len(WORDS)}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(runs in PyTorch|goes through Dynamo)")
        yield


def graph_count():
    return len(backend.report().to_dict()["graphs"])


def results_of(holder, calls, options=GPU):
    """Those of Pumice, and those of PyTorch."""

    def seeded(call):
        torch.manual_seed(1)
        return call()

    expected = [*map(seeded, calls)]
    pumice.accelerate(holder, **options)
    return [*map(seeded, calls)], expected


def tokenizer():
    return hf.BertTokenizer({word: i for i, word in enumerate(WORDS)})


def saved_bert(kind, folder, **settings):
    randomize(kind(hf.BertConfig(**SIZES, **settings))).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def assert_same_answers(ours, theirs):
    """For the labels and scores of a pipeline."""
    ours, theirs = (torch.utils._pytree.tree_leaves(each) for each in (ours, theirs))
    assert ours and ours == [pytest.approx(each, abs=1e-4) for each in theirs]


def test_an_encoder_has_one_graph_for_every_batch_and_length():
    model = randomize(
        hf.DistilBertModel(hf.DistilBertConfig(dim=32, n_layers=1, n_heads=4, vocab_size=31))
    )

    def call(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return model(
            torch.randint(31, (batch, length)), attention_mask=mask.long(), return_dict=True
        )

    shapes = [(1, 1), (2, 7), (1, 30), (5, 1), (3, 3)]
    ours, theirs = results_of(model, [lambda shape=shape: call(*shape) for shape in shapes])
    assert type(ours[0]) is type(theirs[0])
    assert_matches(ours, theirs)
    assert graph_count() == 1


def test_an_encoder_that_asks_for_contiguous_tensors_has_one_graph_too():
    model = randomize(hf.MPNetModel(hf.MPNetConfig(**SIZES)))
    calls = [lambda s=s: model(torch.randint(3, 31, s)) for s in [(2, 7), (1, 1), (2, 1)]]
    assert_matches(*results_of(model, calls))
    assert graph_count() == 1


def test_a_new_kind_of_model_leaves_the_traces_of_others_good(capfd):
    model, tokens = pumice.accelerate(gpt2(), **CPU), torch.randint(31, (2, 5))
    model(tokens)
    capfd.readouterr()
    type("Another", (hf.GPT2Model,), {})(model.config)  # which enters transformers' registries
    model(tokens)
    assert "compiling" not in capfd.readouterr().err


def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(saved_bert(hf.BertModel, tmp_path), device="cpu")
    settings = {"convert_to_tensor": True, "batch_size": 3}
    calls = [lambda texts=texts: model.encode(texts, **settings) for texts in (SENTENCES, "a b")]
    assert_matches(*results_of(model, calls))
    assert graph_count() == 1


def test_a_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = saved_bert(hf.BertForSequenceClassification, tmp_path, num_labels=1)
    model, pairs = CrossEncoder(folder, device="cpu"), [("a b", each) for each in SENTENCES]
    assert_matches(
        *results_of(model, [lambda: model.predict(pairs, batch_size=2, convert_to_tensor=True)])
    )
    assert graph_count() == 1


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("text-classification", hf.BertForSequenceClassification),
        ("ner", hf.BertForTokenClassification),
    ],
)
def test_pipelines_for_text(task, kind, tmp_path):
    pipeline = hf.pipeline(task, saved_bert(kind, tmp_path, num_labels=3), device="cpu")
    assert_same_answers(*results_of(pipeline, [lambda: pipeline(SENTENCES, batch_size=2)]))
    assert graph_count() == 1


def test_a_pipeline_for_images():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], num_labels=4)
    model, processor = (
        randomize(hf.ResNetForImageClassification(config)),
        hf.ViTImageProcessor(do_resize=False),
    )
    pipeline = hf.pipeline("image-classification", model, image_processor=processor, device="cpu")
    draw = np.random.default_rng(0)
    pictures = [
        Image.fromarray(draw.integers(256, size=(*size, 3), dtype=np.uint8))
        for size in [(32, 32), (45, 20)]
    ]
    assert_same_answers(*results_of(pipeline, [lambda: pipeline(pictures)]))
    assert graph_count() == 1


def test_a_pipeline_for_speech(tmp_path):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    model = randomize(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SIZES, **convolutions, **positions)))
    (tmp_path / "vocab.json").write_text(
        str({word: i for i, word in enumerate(WORDS)}).replace("'", '"')
    )
    letters = hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", pad_token="[PAD]", unk_token="[UNK]")
    parts = {
        "tokenizer": letters,
        "feature_extractor": hf.Wav2Vec2FeatureExtractor(),
        "device": "cpu",
    }
    pipeline = hf.pipeline("automatic-speech-recognition", model, **parts)
    sounds = [np.random.default_rng(0).normal(size=size).astype(np.float32) for size in (400, 777)]
    ours, theirs = results_of(pipeline, [lambda sound=sound: pipeline(sound) for sound in sounds])
    assert ours == theirs and len(theirs[1]["text"]) > 10
    assert graph_count() == 1


def gpt2():
    tokens = {"bos_token_id": None, "eos_token_id": None}
    return randomize(
        hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=31, **tokens))
    )


def mistral():
    config = hf.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=5, eos_token_id=None)
    return randomize(hf.MistralForCausalLM(config))


def t5():
    sizes = {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 31,
    }
    config = hf.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return randomize(hf.T5ForConditionalGeneration(config))


def generated(model, prompts, count, **settings):
    mask = torch.ones_like(prompts)
    mask[0, :1] = 0
    result = model.generate(
        prompts, attention_mask=mask, max_new_tokens=count, pad_token_id=0,
        return_dict_in_generate=True, output_logits=True, **settings,
    )  # fmt: skip
    return result.sequences, result.logits


@pytest.fixture
def downloads(monkeypatch):
    """Of a cache, from the device."""
    counted, download = [], pumice._core.Kept.download
    monkeypatch.setattr(
        pumice._core.Kept, "download", lambda self: (counted.append(1), download(self))[1]
    )
    return counted


@pytest.mark.parametrize(("build", "graphs"), [(gpt2, 2), (mistral, 2), (t5, 3)])
def test_generate_greedily_by_sampling_and_with_beams(build, graphs, downloads):
    model, prompts = build(), torch.randint(1, 31, (3, 7))
    calls = [
        lambda: generated(model, prompts[:2], 70),  # which outgrows the first room
        lambda: generated(model, prompts[:, :3], 6, do_sample=True),
        lambda: generated(model, prompts[:2, :4], 8, num_beams=3),
    ]
    assert_matches(*results_of(model, calls))
    assert (graph_count(), downloads) == (graphs, [])


def test_a_cache_grows_geometrically(monkeypatch):
    model, rooms, with_room = gpt2(), [], pumice._core.Session.with_room
    counting = lambda self, array, rows: (rooms.append(rows), with_room(self, array, rows))[1]  # noqa: E731
    monkeypatch.setattr(pumice._core.Session, "with_room", counting)
    generated(pumice.accelerate(model, **GPU), torch.randint(1, 31, (2, 7)), 260)
    assert rooms[::4] == [64, 128, 256, 512]


@pytest.mark.parametrize("options", [GPU, CPU])
@pytest.mark.parametrize("build", [gpt2, mistral])
def test_a_cache_is_what_it_would_be_in_pytorch(build, options):
    model, tokens = build(), torch.randint(1, 31, (2, 12))

    def converse():
        cache = model(tokens[:, :3]).past_key_values
        logits = [model(tokens[:, 3:4], past_key_values=cache).logits]
        cache.crop(-1)
        copies = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
        cache.layers[1].values.mul_(0.5)
        logits += [model(tokens[:, 4:11], past_key_values=c).logits for c in (cache, *copies)]
        cache.reorder_cache(torch.tensor([1, 1]))
        logits.append(model(tokens[:, 11:], past_key_values=cache).logits)
        assert isinstance(cache, hf.DynamicCache) and cache.get_seq_length() == 11
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    assert_matches(*results_of(model, [converse], options))


def test_generate_in_half_precision(downloads):
    model, prompts = mistral(), torch.randint(1, 31, (2, 7))
    eager = copy.deepcopy(model)
    tokens, logits = generated(pumice.accelerate(model, **FP16), prompts, 9)
    mask = torch.ones_like(tokens)
    mask[0, :1] = 0
    expected = eager(tokens, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 6:-1]
    assert_matches(torch.stack(logits, 1), expected, HALF_TOLERANCE)
    assert downloads == []


@pytest.mark.slow
def test_whisper_transcribes_as_in_pytorch():
    pipeline = hf.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    sound = np.sin(np.arange(16000) / 10, dtype=np.float32)
    settings = {"max_new_tokens": 4, "num_beams": 1, "language": "en"}
    ours, theirs = results_of(pipeline, [lambda: pipeline(sound, generate_kwargs=settings)], CPU)
    assert ours == theirs and graph_count() == 3


def test_a_diffusers_pipeline():
    import diffusers

    widths = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        **widths, sample_size=8, cross_attention_dim=32, attention_head_dim=2,
        down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        **widths,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    text = hf.CLIPTextModel(hf.CLIPTextConfig(**SIZES, bos_token_id=2, eos_token_id=3))
    words = tokenizer()
    words.model_max_length = 12
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = [*map(randomize, (vae, text)), words, randomize(unet), scheduler, None, None]
    pipeline = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)

    def paint(height, width):
        return pipeline(
            SENTENCES[:2], height, width, num_inference_steps=3, output_type="pt"
        ).images

    assert_matches(*results_of(pipeline, [lambda: paint(16, 16), lambda: paint(24, 8)]))
    assert graph_count() == 4  # The decoder is called in two steps.


def test_ultralytics_if_it_is_installed(monkeypatch, tmp_path):
    """It is under the AGPL, so nothing installs it."""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    model = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    randomize(model.model)
    draw = np.random.default_rng(0)
    pictures = [
        draw.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(96, 128), (128, 64)]
    ]

    def detect():
        model.predictor = None  # It has a copy of the model.
        settings = {"imgsz": 128, "conf": 0.01, "max_det": 3, "device": "cpu", "verbose": False}
        return [model.predict(each, **settings)[0].boxes.data for each in pictures]

    ours, theirs = results_of(model, [detect])
    assert_matches(ours, theirs)
    assert len(theirs[0][0]) == 3 and graph_count() == 1
