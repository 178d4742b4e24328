"""Servers for tests, on free loopback ports, and models for them that are too small to need an export."""

import asyncio
import contextlib
import http.client
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import uvicorn
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline.artifact import record, tokenizer
from pipeline.serving import server
from pipeline.serving.app import Service, digest_of
from pipeline.serving.limits import Limits
from pipeline.serving.model import served_model
from tests.models import WORDS

LONGEST = 24
_GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
tiny (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => ({outputs}) {{
    one = Constant<value_ints = [1]>()
    two = Constant<value_ints = [2]>()
    axis = Constant<value_int = 1>()
    vectors = Gather(table, input_ids)
    sums = CumSum(vectors, axis)
    {tokens} = Sin(sums)
    mask = Cast<to = 1>(attention_mask)
    weights = Unsqueeze(mask, two)
    kept = Mul({tokens}, weights)
    {pooled} = ReduceSum<keepdims = 0>(kept, one)
}}
"""


def letter_tokenizer():
    letters = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    letters.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    letters.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return letters


def tiny_model(path, text_record, width=16, tokens=None, pooled="sentence_embedding"):
    """Every token and its place count. `tokens` and `pooled` name the outputs that it has."""
    outputs = [f"float[batch, {width}] {pooled}"] * bool(pooled)
    outputs += [f"float[batch, sequence, {width}] {tokens}"] * bool(tokens)
    text = _GRAPH.format(outputs=", ".join(outputs), tokens=tokens or "states", pooled=pooled or "unused")
    model = onnx.parser.parse_model(text)
    table = np.random.default_rng(0).normal(size=(len(WORDS), width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    metadata = {tokenizer.MAIN_KEY: letter_tokenizer().to_str()}
    onnx.helper.set_model_props(model, metadata | ({record.KEY: record.as_json(text_record)} if text_record else {}))
    onnx.save(model, path)
    return path


def tiny_embedder(folder):
    routes = {"": record.Route("sentence_embedding", max_length=LONGEST)}
    text_record = record.Record(record.Task.EMBEDDING, routes, {"query": "q "})
    return tiny_model(folder / "embedder.onnx", text_record, tokens="token_embeddings")


class Client:
    def __init__(self, port, key=None):
        self.port, self.url, self.key = port, f"http://127.0.0.1:{port}", key

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, path, body=None):
        """The response, with its `content` read."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            content = response.read()
        response.content = json.loads(content) if "json" in response.getheader("content-type", "") else content.decode()
        return response

    def post(self, path, **fields):
        response = self.send(path, fields)
        assert response.status == 200, response.content
        return response.content

    def metric(self, name):
        lines = self.send("/metrics").content.splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), 0)


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def in_thread(path, key=None, **limits):
    """The client has the served `model`, for tests that stall it or break it."""
    with served_model(path, "tiny") as model, server.listening("127.0.0.1", 0) as listener:
        application = Service(model, Limits(**limits), digest_of(key)).application()
        running = uvicorn.Server(uvicorn.Config(application, log_config=None, access_log=False))
        client = Client(listener.getsockname()[1], key)
        client.model = model
        (thread := threading.Thread(target=asyncio.run, args=[running.serve([listener])], daemon=True)).start()
        try:
            yield client
        finally:
            running.should_exit = True
            thread.join(60)


@contextlib.contextmanager
def in_process(*arguments, python=("-m", "pipeline"), **environment):
    """`bertfuse serve`. The client has its `process`, and what it `said` as it started."""
    command = [sys.executable, *python, "serve", *map(str, arguments), "--port", "0"]
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}
    environment = (
        inherited | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])} | environment
    )
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as process:
        try:
            said = ""
            while not (line := process.stdout.readline()).startswith("Serving "):
                assert line, said
                said += line
            client = Client(int(line.rpartition(":")[2]))
            client.process, client.said = process, said + line
            yield client
        finally:
            if process.poll() is None:
                process.terminate()
                process.communicate()
