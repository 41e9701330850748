"""Stand-ins for OpenAI, Anthropic and a server of one's own, written from their API references. They keep the bill."""

import datetime
import email
import hashlib
import json
import random
import re
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import tokenizers
from huggingface_hub import hf_hub_download

KEY = "sk-stand-in-0123456789"
FAULTS = ("429", "500", "timeout", "cut", "not JSON", "no usage")


class Rates(NamedTuple):
    """Dollars for a million tokens, and the cache's rules."""

    input: float
    output: float
    read: float
    write: float
    minimum: int = 1024
    block: int = 1
    lifetime: float = 300


class Refusal(Exception):
    def __init__(self, status, message, kind="invalid_request_error"):
        self.status, self.body = status, {"type": "error", "error": {"type": kind, "message": message}}


@cache
def tokenizer_folder():
    return Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).parent


@cache
def _tokenizer():
    return tokenizers.Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))


def tokens(text):
    return _tokenizer().encode(text).ids


def digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()[:8]


def plain_answer(text, schema):
    """It depends on the last line of the prompt alone."""
    mark = digest(text.strip().splitlines()[-1])
    if schema is None:
        return f"reply {mark}"
    return json.dumps(_instance(schema, int(mark, 16)))


def _instance(schema, number):
    if "enum" in schema:
        return schema["enum"][number % len(schema["enum"])]
    if schema["type"] == "object":
        return {name: _instance(part, number) for name, part in schema["properties"].items()}
    return {"integer": number % 100, "string": f"{number:x}", "array": []}[schema["type"]]


class StandIn(ThreadingHTTPServer):
    daemon_threads, request_queue_size, base = True, 512, "/v1"

    def __init__(
        self, rates, *, key=KEY, seconds=0.01, fault_share=0.0, faults=FAULTS, most_at_once=None, most_blocks=None
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rates, self.key, self.seconds, self.most_at_once = rates, key, seconds, most_at_once
        self.fault_share, self.faults, self.random = fault_share, faults, random.Random(0)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}{self.base}", plain_answer
        self.check = self.on_call = lambda *_: None
        """Tests put refusals and kills here."""
        self.lock, self.usd, self.counts, self.bodies, self.is_dead = threading.RLock(), 0.0, Counter(), [], False
        self.cached, self.skipped_seconds, self.batches, self.files = {}, 0, {}, {}
        self.most_blocks, self.lose = most_blocks, set()
        """The second has the numbers of the lines, over all batches, that expire."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.die()

    def die(self):
        self.is_dead = True
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def is_cached(self, prefix):
        return self.cached.get(prefix, 0) > time.monotonic() + self.skipped_seconds

    def store(self, prefixes):
        """Past `most_blocks`, those that were used longest ago go."""
        for prefix in prefixes:
            self.cached.pop(prefix, None)
            self.cached[prefix] = time.monotonic() + self.skipped_seconds + self.rates.lifetime
        while len(self.cached) > (self.most_blocks or len(self.cached)):
            del self.cached[next(iter(self.cached))]
            self.counts["evicted"] += 1

    def complete(self, body, share=1.0):
        """A prefix is cached only when its reply is ready."""
        self.check(body)
        prompt, schema = self.prompt(body)
        marks = [place for place, (_, is_marked) in enumerate(prompt) if is_marked]
        if len(marks) > 4:
            raise Refusal(400, "A maximum of 4 blocks with cache_control may be provided.")
        pieces = [tokens(text) for text, _ in prompt]
        length, ends = sum(map(len, pieces)), {}
        if self.is_explicit(body):
            ends = {sum(map(len, pieces[: at + 1])): digest(pieces[: at + 1]) for at in marks}
        else:
            flat, name = [token for piece in pieces for token in piece], body.get("cache_salt")
            for end in range(self.rates.block, length + 1, self.rates.block):
                ends[end] = name = digest(name, flat[end - self.rates.block : end])
        can_cache = share == 1 or self.is_explicit(body)  # OpenAI's older models have no cached rate in a batch.
        ends = {end: name for end, name in ends.items() if end >= self.rates.minimum and can_cache}
        read = max((end for end, name in ends.items() if self.is_cached(name)), default=0)
        written = max(ends, default=0) - read if self.is_explicit(body) else 0
        time.sleep(self.seconds if share == 1 else 0)
        text = self.answer("".join(text for text, _ in prompt if not text.startswith("\0")), schema)
        most = body.get("max_tokens") or body.get("max_completion_tokens")
        kept, rates = tokens(text or "")[:most], self.rates
        is_cut = len(kept) < len(tokens(text or ""))
        with self.lock:
            self.store(reversed(ends.values()))
            prompt_usd = (length - read - written) * rates.input + read * rates.read + written * rates.write
            self.usd += share * (prompt_usd + len(kept) * rates.output) / 1e6
            self.counts.update(billed=1, prompt=length, read=read, written=written, output=len(kept))
            self.bodies.append(body)
        return self.reply(_tokenizer().decode(kept) if is_cut else text, is_cut, length, read, written, len(kept))

    def run_lines(self, bodies):
        """By custom id, each line's status and body, in any order. A line that expired has None."""
        results = {}
        for name, body in bodies.items():
            self.counts["lines"] += 1
            try:
                results[name] = None if self.counts["lines"] in self.lose else (200, self.complete(body, 0.5))
            except Refusal as refusal:
                results[name] = refusal.status, refusal.body
        return dict(self.random.sample(list(results.items()), len(results)))

    def page(self, batches):
        shown = [self.shown(batch) for batch in reversed(batches)]
        return {"data": shown, "has_more": False, "first_id": None, "last_id": None}


def _blocks(role, content, mark):
    """With the frame of a turn, whose pieces start with a NUL so that an answer can leave them out."""
    parts = [{"text": content}] if isinstance(content, str) else content
    if not all(part["text"].strip() for part in parts):
        raise Refusal(400, "text content blocks must contain non-whitespace text")
    return [(f"\0{role}\n", False), *((part["text"], mark in part) for part in parts), ("\0", False)]


class OpenAI(StandIn):
    def is_authorized(self, headers):
        return not self.key or headers.get("Authorization") == f"Bearer {self.key}"

    def is_explicit(self, body):
        return body.get("prompt_cache_options", {}).get("mode") == "explicit"

    def prompt(self, body):
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        if schema and schema["type"] != "object":
            raise Refusal(400, "Invalid schema for response_format: it must be of type object.")
        return [*([("\0" + json.dumps(schema), False)] if schema else []), *self.turns(body)], schema

    def turns(self, body):
        turns = [_blocks(turn["role"], turn["content"], "prompt_cache_breakpoint") for turn in body["messages"]]
        return [*(block for turn in turns for block in turn), ("\0assistant\n", False)]

    def reply(self, text, is_cut, prompt, read, written, output):
        message = {"role": "assistant", "content": text, "refusal": "No." if text is None else None}
        details = {"cached_tokens": read, "cache_write_tokens": written}
        return {
            "choices": [{"index": 0, "message": message, "finish_reason": "length" if is_cut else "stop"}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": details},
        }

    def route(self, method, path, content, headers):
        match method, path.split("/")[2:]:
            case "POST", ["chat", "completions"]:
                return self.complete(json.loads(content))
            case "POST", ["files"]:
                form = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + content)
                return {"id": self.keep(next(p for p in form.walk() if p.get_filename()).get_payload(decode=True))}
            case "GET", ["files", name, "content"]:
                return self.files[name]
            case "DELETE", ["files", name]:
                return {"id": name, "deleted": bool(self.files.pop(name))}
            case "POST", ["batches"]:
                return self.shown(self.create(json.loads(content)))
            case "GET", ["batches"]:
                return self.page(list(self.batches.values()))
            case "GET", ["batches", name]:
                self.batches[name]["polls"] += 1
                return self.shown(self.batches[name])
        raise Refusal(404, "Unknown request URL")

    most_queued = None

    def create(self, asked):
        lines = list(map(json.loads, self.files[asked["input_file_id"]].splitlines()))
        batch = asked | {"id": f"batch_{uuid.uuid4().hex}", "created_at": int(time.time()), "polls": 0}
        self.batches[batch["id"]] = batch
        if self.most_queued and len(lines) > self.most_queued:
            error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}
            batch |= {"status": "failed", "errors": {"data": [error]}}
            return batch
        files = {"output_file_id": [], "error_file_id": []}
        for name, result in self.run_lines({line["custom_id"]: line["body"] for line in lines}).items():
            response = result and {"status_code": result[0], "body": result[1]}
            line = {"custom_id": name, "response": response, "error": None if result else {"code": "batch_expired"}}
            files["output_file_id" if result and result[0] == 200 else "error_file_id"].append(json.dumps(line))
        batch |= {kind: self.keep("\n".join(own).encode()) for kind, own in files.items() if own}
        return batch

    def keep(self, content):
        self.files[name := f"file-{uuid.uuid4().hex}"] = content
        return name

    def shown(self, batch):
        return {"status": "completed" if batch["polls"] > 1 else "in_progress"} | batch


class OwnServer(OpenAI):
    """As vLLM: blocks of 16 tokens, any schema, and none in the prompt."""

    def __init__(self, **settings):
        super().__init__(Rates(1, 2, 0.1, 1, minimum=0, block=16), **{"key": None} | settings)

    def prompt(self, body):
        return self.turns(body), body.get("response_format", {}).get("json_schema", {}).get("schema")


class Anthropic(StandIn):
    base = ""

    def is_authorized(self, headers):
        has_key = headers.get("x-api-key") == self.key or headers.get("Authorization") == f"Bearer {self.key}"
        return has_key and "anthropic-version" in headers

    def is_explicit(self, body):
        return True

    def prompt(self, body):
        schema = body.get("output_config", {}).get("format", {}).get("schema")
        turns = [("system", body["system"])] if "system" in body else []
        turns += [(turn["role"], turn["content"]) for turn in body["messages"]]
        blocks = [block for role, content in turns for block in _blocks(role, content, "cache_control")]
        return [*([("\0" + json.dumps(schema), False)] if schema else []), *blocks, ("\0assistant\n", False)], schema

    def reply(self, text, is_cut, prompt, read, written, output):
        usage = {"input_tokens": prompt - read - written, "output_tokens": output}
        return {
            "content": [] if text is None else [{"type": "text", "text": text}],
            "stop_reason": "refusal" if text is None else "max_tokens" if is_cut else "end_turn",
            "usage": usage | {"cache_read_input_tokens": read, "cache_creation_input_tokens": written},
        }

    def route(self, method, path, content, headers):
        match method, path.split("/")[3:]:
            case "POST", []:
                return self.complete(json.loads(content))
            case "POST", ["batches"]:
                return self.shown(self.create(json.loads(content)["requests"]))
            case "GET", ["batches"]:
                return self.page(list(self.batches.values()))
            case "GET", ["batches", name]:
                self.batches[name]["polls"] += 1
                return self.shown(self.batches[name])
            case "GET", ["batches", name, "results"]:
                return "\n".join(map(json.dumps, self.batches[name]["lines"])).encode()
            case "DELETE", ["batches", name]:
                return {"id": self.batches.pop(name)["id"], "type": "message_batch_deleted"}
        raise Refusal(404, "Not found", "not_found_error")

    def create(self, requests):
        if not all(re.fullmatch(r"[\w-]{1,64}", request["custom_id"]) for request in requests):
            raise Refusal(400, "custom_id is not valid")
        lines = []
        for name, result in self.run_lines({each["custom_id"]: each["params"] for each in requests}).items():
            kind, key = ("succeeded", "message") if result and result[0] == 200 else ("errored", "error")
            outcome = {"type": kind, key: result[1]} if result else {"type": "expired"}
            lines.append({"custom_id": name, "result": outcome})
        batch = {"id": f"msgbatch_{uuid.uuid4().hex}", "lines": lines, "polls": 0}
        batch["created_at"] = datetime.datetime.now(datetime.UTC).isoformat()
        self.batches[batch["id"]] = batch
        return batch

    def shown(self, batch):
        counts = {"processing": len(batch["lines"]), "succeeded": 0, "errored": 0, "canceled": 0, "expired": 0}
        return {
            "id": batch["id"],
            "created_at": batch["created_at"],
            "request_counts": counts,
            "processing_status": "ended" if batch["polls"] > 1 else "in_progress",
            "results_url": f"{self.url}/v1/messages/batches/{batch['id']}/results",
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle_call(self):
        server, path = self.server, self.path.partition("?")[0]
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.counts.update(calls=1, at_once=1)
            server.counts["most_at_once"] = max(server.counts["most_at_once"], at_once := server.counts["at_once"])
            fault = server.random.choice(server.faults) if server.random.random() < server.fault_share else None
            server.counts[fault] += 1
        try:
            if not server.is_authorized(self.headers):
                raise Refusal(401, f"Incorrect API key provided: {self.headers.get('Authorization')}")
            if fault == "429" or at_once > (server.most_at_once or at_once):
                raise Refusal(429, "Rate limit reached", "rate_limit_error")
            if fault == "500":
                raise Refusal(500, "The server had an error", "api_error")
            status, body = 200, server.route(self.command, path, content, self.headers)
            fault = server.on_call(self.command, path) or fault
        except Refusal as refusal:
            status, body = refusal.status, refusal.body
        finally:
            with server.lock:
                server.counts["at_once"] -= 1
        self.send(status, body, "cut" if server.is_dead else fault)

    def send(self, status, body, fault):
        if fault == "no usage" and isinstance(body, dict):
            body = {name: value for name, value in body.items() if name != "usage"}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        content = b"<html>Bad gateway</html>" if fault == "not JSON" else content
        self.close_connection = fault in ("timeout", "cut")
        if fault == "timeout":
            with suppress(OSError):
                self.rfile.read(1)  # Until the client gives up.
            return
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 429:
            self.send_header("Retry-After", "0.05")
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_POST = do_DELETE = handle_call
