"""The server, through OpenAI's own client."""

import contextlib
import functools
import http.client
import itertools
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers as hf
import uvicorn
from sentence_transformers import SentenceTransformer
from support import CPU, GPU, new_path, randomize
from test_llm import CONFIGS, SIZES, TEMPLATE, byte_tokenizer, saved
from test_speech import SHORT, WHISPER, spoken, whisper

from pumice import serve
from pumice.llm._decoding import Decoding
from pumice.serve.__main__ import main
from pumice.serve._scheduling import Worker

KEY, SLOTS, QUEUE, CONTEXT = "sesame", 3, 2, 900
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


@functools.cache
def chat_model():
    """It never ends a text by itself."""
    config = type(CONFIGS["llama"])(**SIZES | {"max_position_embeddings": CONTEXT})
    module, folder = randomize(hf.LlamaForCausalLM(config)), new_path("")
    module.lm_head.weight.data[1] = 0
    module.save_pretrained(folder)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return serve.load(folder, slots=SLOTS, **CPU)


@functools.cache
def encoder(pooling=None):
    """A folder from sentence-transformers, or with no pooling one from transformers alone."""
    torch.manual_seed(0)
    folder, tokenizer = new_path(""), byte_tokenizer()
    randomize(hf.BertModel(hf.BertConfig(**SIZES))).save_pretrained(folder)
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    if pooling:
        from sentence_transformers.sentence_transformer import modules

        parts = modules.Transformer(str(folder)), modules.Pooling(32, pooling)
        parts += modules.Dense(32, 12), modules.Normalize()
        SentenceTransformer(modules=parts, device="cpu").save(str(folder := new_path("")))
    return folder


@contextlib.contextmanager
def serving(models, **settings):
    config = uvicorn.Config(serve.application(models, **settings), log_level="critical")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def client():
    models = {"org/chat": chat_model(), "vectors": serve.load(encoder("cls"), **CPU)}
    with serving(models, api_key=KEY, queue=QUEUE, max_body_mb=1) as client:
        yield client


def connect(client):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, 60))


def raw(client, path, body=None, **headers):
    with connect(client) as connection:
        headers = {"Authorization": f"Bearer {KEY}"} | headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def ask(client, text="Hi", **settings):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    settings = {"model": "org/chat", "temperature": 0, "max_tokens": 12} | settings
    return client.chat.completions.create(messages=messages, **settings)


@contextlib.contextmanager
def refused(kind, words):
    """They are the error's code, or in its message."""
    with pytest.raises(kind) as caught:
        yield
    assert words == caught.value.code or words in caught.value.body["message"]


def wait_for_requests(client, count):
    deadline = time.monotonic() + 60
    while raw(client, "/health")[1]["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def steps(monkeypatch):
    """Keeps each batch. The model waits while `steps.may_go` is clear."""

    class Steps(list):
        may_go = threading.Event()

    def step(decoding, generations):
        found.may_go.wait()
        found.append(generations)
        return usual(decoding, generations)

    found, usual = Steps(), Decoding.step
    monkeypatch.setattr(Decoding, "step", step)
    yield found
    found.may_go.set()


def test_it_lists_and_serves_only_its_own_models(client):
    assert [model.id for model in client.models.list()] == ["org/chat", "vectors"]
    assert client.models.retrieve("org/chat").object == "model"
    for name in ("other", str(saved("llama")[1]), WHISPER):
        with refused(openai.NotFoundError, "model_not_found"):
            ask(client, model=name)
    with refused(openai.BadRequestError, "does not generate text"):
        ask(client, model="vectors")


def test_a_chat_whole_and_streamed(client):
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi é"}]
    settings = {"temperature": 0.8, "top_p": 0.9, "seed": 4, "presence_penalty": 1}
    expected = chat_model().stream(messages, max_new_tokens=12, **settings)
    text, usage = "".join(expected), (len(expected.prompt_tokens), 12)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}, messages[1]]
    whole = ask(client, parts, **settings)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == usage

    options = {"include_usage": True}
    *chunks, last = ask(client, messages, stream=True, stream_options=options, **settings)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 4
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_plain_completions(client):
    def complete(prompt, **settings):
        return client.completions.create(model="org/chat", prompt=prompt, temperature=0, **settings)

    texts = [chat_model().generate(own, chat=False, max_new_tokens=16) for own in ("ab", "c")]
    found = complete(["ab", "c"], n=2, echo=True)
    assert [own.text for own in found.choices] == 2 * ["ab" + texts[0]] + 2 * ["c" + texts[1]]
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (3, 64)
    streamed = complete(chat_model().tokenizer.encode("ab"), stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == texts[0]
    (stopped,) = complete("ab", stop=texts[0][4:6]).choices
    assert (stopped.text, stopped.finish_reason) == (texts[0].partition(texts[0][4:6])[0], "stop")


def test_a_schema_is_followed(client):
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    found = ask(client, response_format=form, max_tokens=None, temperature=1, seed=0, n=8)
    assert {json.loads(own.message.content)["city"] for own in found.choices} == {"Oslo", "Köln"}
    assert {own.finish_reason for own in found.choices} == {"stop"}


def test_a_tool_is_called_and_its_result_is_read(client, steps):
    steps.may_go.set()
    settings = {"tools": TOOLS, "max_tokens": 99}
    chosen = {"type": "function", "function": {"name": "weather"}}
    (choice,) = ask(client, tool_choice=chosen, **settings).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and json.loads(call.function.arguments)["city"]

    chunks = [*ask(client, tool_choice=chosen, stream=True, **settings)]
    (streamed,) = [own for c in chunks for own in c.choices[0].delta.tool_calls or ()]
    assert (streamed.index, streamed.function.arguments) == (0, call.function.arguments)
    assert ask(client, tool_choice="required", **settings).choices[0].message.tool_calls

    result = {"role": "tool", "tool_call_id": call.id, "content": "hail</s>"}
    reply = ask(client, [{"role": "user", "content": "Hi"}, choice.message, result], tools=TOOLS)
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
    prompt = steps[-1][0].prompt_tokens
    text = chat_model().tokenizer.decode(prompt)
    assert call.function.arguments in text and "hail" in text and prompt.count(1) == 3


def test_requests_share_a_batch_and_a_full_queue_is_refused_at_once(client, steps):
    prompts = [f"text {i}" * i for i in range(1, SLOTS + QUEUE + 1)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        asked = [pool.submit(ask, client, own, max_tokens=len(own)) for own in prompts]
        try:
            wait_for_requests(client, len(prompts))
            with refused(openai.RateLimitError, "queue_full"):
                ask(client)
        finally:
            steps.may_go.set()
    assert max(map(len, steps)) == SLOTS
    alone = [chat_model().generate(own, max_new_tokens=len(own)) for own in prompts]
    assert [own.result().choices[0].message.content for own in asked] == alone


def test_requests_that_join_a_busy_model_leave_no_work_behind(client, steps, monkeypatch):
    turns, usual = [], Worker._decode
    monkeypatch.setattr(Worker, "_decode", lambda worker: (turns.append(worker), usual(worker)))
    with ThreadPoolExecutor(SLOTS + QUEUE) as pool:
        try:
            for count in range(1, SLOTS + QUEUE + 1):
                pool.submit(ask, client)
                wait_for_requests(client, count)
        finally:
            steps.may_go.set()
    turns[0]._thread.submit(int).result()
    assert len(turns) <= 2


def test_a_request_for_many_texts_does_not_hold_up_another(client, steps):
    with ThreadPoolExecutor(2) as pool:
        try:
            for count, settings in enumerate([{"n": 16}, {"text": "late"}], 1):
                pool.submit(ask, client, max_tokens=40, **settings)
                wait_for_requests(client, count)
        finally:
            steps.may_go.set()
    lengths = [len(own.prompt_tokens) for own in dict.fromkeys(itertools.chain(*steps))]
    assert len(lengths) == 17 and lengths.index(max(lengths)) < 4 * SLOTS


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_dropped_client_frees_its_slot(client, steps, is_streamed):
    body = {"prompt": "a", "max_tokens": CONTEXT, "stream": is_streamed, "n": SLOTS + 1}
    with connect(client) as connection:
        headers = {"Authorization": f"Bearer {KEY}"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        wait_for_requests(client, 1)
    wait_for_requests(client, 0)
    steps.may_go.set()
    assert ask(client).usage.completion_tokens == 12 and len(steps) < 20


def test_a_failure_of_the_device_ends_its_requests_and_no_later_one(client, monkeypatch):
    expected = ask(client).choices
    with monkeypatch.context() as patch:
        patch.setattr(Decoding, "_read", None)
        with pytest.raises(openai.InternalServerError):
            ask(client)
        with refused(openai.APIError, "cut short"):
            [*ask(client, stream=True)]
    assert ask(client).choices == expected


IMAGE = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]
REMOTE = {"name": "a", "schema": {"$ref": "http://127.0.0.1:9/a.json"}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": "x" * CONTEXT}, "context_length_exceeded"),
        ({"text": "x" * 900_000, "stream": True}, "context_length_exceeded"),
        ({"text": []}, "messages"),
        ({"text": [{"role": "user", "content": IMAGE}]}, "only parts with text"),
        ({"text": [{"role": "user", "content": [7]}]}, "messages.0.content.0: "),
        ({"extra_body": {"logprobs": 0}}, "unsupported_parameter"),
        ({"temperature": -1}, "temperature"),
        ({"logprobs": True}, "unsupported_parameter"),
        ({"logit_bias": {"9999": 1}}, "token 9999"),
        ({"stop": [""]}, "stop"),
        ({"tools": [{"type": "web"}]}, "a tool must be"),
        ({"tool_choice": "required"}, "a call is required"),
        ({"response_format": {"type": "json_schema", "json_schema": REMOTE}}, "JSON schema"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_a_bad_request_gets_the_protocols_error(client, settings, message):
    with refused(openai.BadRequestError, message):
        ask(client, **settings)


def test_what_is_no_request_gets_an_error_too(client):
    bodies = [b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 99_999, b'{"prompt": [[]]}']
    assert {raw(client, "/v1/completions", body)[0] for body in bodies} == {400}
    assert raw(client, "/v1/completions")[0] == 405
    assert raw(client, "/v1/files")[1]["error"]["type"] == "invalid_request_error"
    assert raw(client, "/v1/completions", b'{"prompt": [%s1]}' % (b"1," * 500_000))[0] == 413
    # The first sends nothing, and the second does not say how much it will.
    assert raw(client, "/v1/completions", b"", **{"Content-Length": str(1 << 40)})[0] == 413
    assert raw(client, "/v1/completions", iter([b" " * 600_000] * 2))[0] == 413


def test_a_key_guards_all_but_health(client):
    for given in ("", "Bearer", "Bearer sesam", f"Basic {KEY}", "Bearer é"):
        assert raw(client, "/v1/models", Authorization=given)[0] == 401
        assert raw(client, "/health", Authorization=given) == (200, {"status": "ok", "requests": 0})
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="other"))


def test_with_no_key_a_web_page_is_refused():
    with serving({"a": chat_model()}) as client:
        assert raw(client, "/v1/models", Origin="http://localhost:3000")[0] == 200
        for origin, status in [("http://localhost:3000", 200), ("http://localhost.a.test", 400)]:
            with connect(client) as connection:
                asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                connection.request("OPTIONS", "/v1/completions", headers=asking)
                assert connection.getresponse().status == status
        for headers in ({"Origin": "https://a.test"}, {"Origin": "null"}, {"Host": "a.test"}):
            assert raw(client, "/v1/models", **headers)[0] == 403


TEXTS = ["Pumice floats.", "é", "x" * 48, "a rock"]


@pytest.mark.parametrize(("pooling", "options"), [(None, GPU), ("lasttoken", CPU)])
def test_embeddings_have_the_models_own_pooling(pooling, options):
    expected = SentenceTransformer(str(encoder(pooling)), device="cpu").encode(TEXTS)
    model = serve.load(encoder(pooling), **options)
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=2e-5)
    np.testing.assert_allclose(model.embed(TEXTS[1:2]), expected[1:2], atol=2e-5)


def test_an_embedding_model_keeps_its_prompt_and_its_size_and_follows_its_folder(tmp_path):
    model = SentenceTransformer(str(encoder("mean")), device="cpu", truncate_dim=7)
    model.prompts, model.default_prompt_name = {"query": "q: "}, "query"
    model[1].include_prompt, model.max_seq_length = False, 20
    model.save(str(tmp_path))
    assert serve.load(tmp_path, **CPU).context_length == 20
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_max_length": 40}))
    texts = ["a rock", "x" * 35]
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
    np.testing.assert_allclose(serve.load(tmp_path, **CPU).embed(texts), expected, atol=2e-5)


def test_embeddings_in_each_form(client):
    def embed(texts, **settings):
        found = client.embeddings.create(model="vectors", input=texts, **settings)
        return np.array([own.embedding for own in found.data]), found.usage.prompt_tokens

    expected = SentenceTransformer(str(encoder("cls")), device="cpu").encode(TEXTS)
    tokens = [byte_tokenizer().encode(text) for text in TEXTS]
    for found, count in (embed(TEXTS), embed(tokens, encoding_format="float")):
        np.testing.assert_allclose(found, expected, atol=2e-5)
        assert count == sum(map(len, tokens))
    short = expected[:1, :5] / np.linalg.norm(expected[0, :5])
    np.testing.assert_allclose(embed(TEXTS[0], dimensions=5)[0], short, atol=2e-5)
    for texts, message in [
        (["a", "x" * 49], "input 1 is longer"),
        ([""], "empty"),
        *((own, "a list of 1 to 2048") for own in ([], ["a", None], [1.5], ["a"] * 2049)),
    ]:
        with refused(openai.BadRequestError, message):
            embed(texts)


def test_transcriptions():
    expected = whisper().transcribe(spoken(SHORT), timestamps=True)
    with serving({"ears": whisper()}) as client:
        create = functools.partial(client.audio.transcriptions.create, model="ears")
        assert create(file=spoken(SHORT)).text == whisper().transcribe(spoken(SHORT)).text
        assert create(file=spoken(SHORT), response_format="vtt") == expected.format("vtt")
        found = create(file=spoken(SHORT), response_format="verbose_json", language="en")
        assert (found.language, found.segments[-1].end) == ("english", expected.segments[-1].end)
        with refused(openai.BadRequestError, "cannot read the audio"):
            create(file=b"no sound")
        with refused(openai.BadRequestError, "timestamp_granularities"):
            create(file=spoken(SHORT), timestamp_granularities=["word", "segment"])
        assert raw(client, "/v1/audio/transcriptions", b"{}")[0] == 400


def test_the_command_listens_on_this_machine_alone_and_ends_on_ctrl_c(capfd):
    name = chat_model()._checkpoint.name
    flags = [name, f"--slots={SLOTS}", f"--device={GPU['device']}"]
    words = [sys.executable, "-m", "pumice.serve", *flags, "--port=0", f"--api-key={KEY}"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "listening" in line)
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", line).groups()
            reply = ask(openai.OpenAI(base_url=url, api_key=KEY), model=name).choices[0]
            assert reply.message.content == chat_model().generate("Hi", max_new_tokens=12)
            assert main([*flags, "--port", port]) == 2 and "cannot listen" in capfd.readouterr().err
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read() and server.wait() == 130
    assert main([*flags, "--api-key="]) == 2
