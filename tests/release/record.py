"""Makes the folder 9ee87c9 with the released code, from made-up data.

Run `python tests/release/record.py` in a clone that has that commit, and only to add a case.
Never record anew to make a test pass: users hold files like these.
"""

import base64
import contextlib
import datetime
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

HERE = Path(__file__).absolute().parent
sys.path[:1] = [str(HERE.parent)]

from release import baseline, surface, wire  # noqa: E402
from release.baseline import RECORDED, command, read_result, set_flags  # noqa: E402

_SMALL = """\
method = "dpzv"
device = "cpu"
train = { steps = 12, batch_size = 32, directions = 4, evaluations = 2, codec = "fp32" }
head = { steps = 12, hidden = 4 }
network = { transport = "memory", timeout = 200.0 }
"""
_SERVER = 'server = { data = "server.csv", label = "y" }\n'
_TUNING = """\
device = "cpu"
data = { train = "reviews.csv", test = "reviews-test.csv", label = "label" }
prompt = { template = "{text} It was {mask} .", label_words = { bad = "terrible", good = "great" } }
train = { steps = 8, batch_size = 16, evaluations = 2 }
"""
CONFIGS = {
    "tables": _SMALL
    + _SERVER
    + """\
privacy = { epsilon = 8.0 }
model = { embedding_dim = 2 }
clients.bank = { data = "bank.csv" }
clients.telecom = { data = "telecom.csv" }
""",
    "pair": _SMALL
    + _SERVER
    + """\
privacy = { epsilon = 8.0, insecure_noise_seed = 1 }
model = { embedding_dim = 2 }
clients.bank = { data = "bank.csv" }
""",
    "upload-noise": _SMALL
    + _SERVER
    + """\
privacy = { epsilon = 8.0, insecure_noise_seed = 1 }
upload = { epsilon = 50.0 }
model = { embedding_dim = 2 }
[clients.bank]
data = "bank.csv"
use = ["income", "plan"]
columns = { income.range = [-4.0, 4.0], plan.categories = ["basic", "gold", "plus"] }
""",
    "backbone": _SMALL
    + _SERVER
    + """\
privacy = { epsilon = 8.0 }
model = { embedding_dim = 2, pretrained = "./tiny", tune = "top-k", max_tokens = 12 }
clients.desk = { data = "desk.csv", text = "note" }
""",
    "cnn": _SMALL
    + """\
privacy = { epsilon = 8.0, insecure_noise_seed = 1 }
model = { embedding_dim = 2, encoder = "cnn", blocks = 1 }
data = { dataset = "digits", rows = 120, clients = 1 }
""",
    "head": _TUNING + 'model = { name = "./tiny" }\nprivacy = { epsilon = 8.0 }\n',
    "dpzero": _TUNING
    + """\
model = { name = "./tiny", tune = "full" }
privacy = { epsilon = 8.0, insecure_noise_seed = 1 }
""",
    "dp-sgd": _TUNING
    + """\
method = "dp-sgd"
model = { name = "./tiny", tune = "lora", lora_rank = 2 }
privacy = { epsilon = 8.0, insecure_noise_seed = 1 }
""",
    "sweep": 'config = "pair.toml"\nseeds = [0]\ngrid = { method = ["frozen", "dpzv"] }\n',
}
# Two runs at ε = 8 are charged, so a third fits and a fourth does not.
LEDGER = {
    "privacy.ledger": "budget.jsonl",
    "privacy.lifetime_epsilon": 25.0,
    "privacy.lifetime_delta": 1e-4,
}


def write_tables(folder, rows, seed):
    import reviews

    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    ids = [f"{seed}{row:03}" for row in range(rows)]
    values = random.normal(size=(4, rows)).round(2)
    good = values[0] - values[1] + values[3] / 2 > 0
    notes = {label: text for text, label in reviews.rows(2)}
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(37 * row) for row in range(rows)]
    tables = {
        "server": {"y": np.where(good, "yes", "no"), "balance": values[3]},
        "bank": {
            "income": np.where(np.arange(rows) % 17 == 3, np.nan, values[0]),
            "plan": random.choice(["basic", "gold", "plus"], rows),
        },
        "telecom": {
            "calls": values[1],
            "texts": values[2],
            "since": [f"{day:%d.%m.%Y}" for day in days],
        },
        "desk": {"note": np.where(good, notes["good"], notes["bad"])},
    }
    for name, columns in tables.items():
        dialect = {"sep": ";", "decimal": ","} if name == "telecom" else {}
        frame = pd.DataFrame({"id": ids} | columns).sample(frac=1, random_state=len(name))
        frame.to_csv(folder / f"{name}.csv", index=False, **dialect)


def write_inputs():
    import reviews
    import tiny

    write_tables(Path(), 160, 1)
    write_tables(Path("new"), 24, 2)
    reviews.write(Path("reviews.csv"), reviews.rows(64))
    reviews.write(Path("reviews-test.csv"), reviews.rows(16, seed=1))
    tiny.save(Path("tiny"), width=8, layers=2)
    for name, text in CONFIGS.items():
        Path(f"{name}.toml").write_text(text)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed(folder, at):
    """Leave `folder` as a kill would, once release number `at` is charged and not yet logged.

    The last checkpoints are from some steps before.
    """
    from dpzv.privacy.releases import Releases
    from dpzv.runs.progress import CheckpointTimer

    release, count = Releases.release, 0

    def watched(self, stream, index, compute):
        def computing():
            nonlocal count
            count += 1
            if count == at:
                shutil.copytree(folder, "snapshot")
                raise Killed
            return compute()

        return release(self, stream, index, computing)

    with (
        mock.patch.object(Releases, "release", watched),
        mock.patch.object(CheckpointTimer, "due", property(lambda self: count <= at // 2)),
        contextlib.suppress(Killed),
    ):
        yield
    shutil.rmtree(folder)
    os.rename("snapshot", folder)


def store_runs():
    ledger = set_flags(LEDGER)
    command("simulate", "tables.toml", "--out", "finished", *ledger)
    with killed("charged", 20):
        command("simulate", "tables.toml", "--out", "charged", *ledger)
    command("simulate", "backbone.toml", "--out", "backbone")
    command("finetune", "head.toml", "--out", "finetuned")
    for name, words in baseline.RESUMED.items():
        with killed(
            name, {"finetune": 6, "simulate": 20 if name == "unfinished" else 14}[words[0]]
        ):
            command(*words, "--out", name)
    command("sweep", "sweep.toml", "--out", "sweep")
    for path in (*Path("sweep").glob("*.png"), Path("sweep/report.html")):
        path.unlink()  # they are large, and every sweep draws them anew


def expectations():
    import transformers

    import dpzv

    found = {"scores": {}, "resumed": {}, "golden": {}}
    for run, tables in baseline.SCORED.items():
        for head in "refit", "private":
            found["scores"][f"{run} {head}"] = dpzv.predict(run, tables, head=head).to_dict("list")
    for name, words in baseline.RESUMED.items():
        command(*words, "--out", name, "--resume")
        found["resumed"][name] = read_result(name)
    for name, settings in baseline.GOLDEN.items():
        settings = baseline.REPEATABLE | settings
        found["golden"][name] = dpzv.simulate("tables.toml", f"golden-{name}", settings=settings)
    tables = {name: f"{name}.csv" for name in ("bank", "telecom")}
    found["check"] = dpzv.check("server.csv", tables, label="y", epsilon=8)
    found["printed"] = repr(transformers.AutoModelForMaskedLM.from_pretrained("tiny"))
    return found


def conversations():
    """All that a client and the server say in a training and in a joint prediction."""
    from dpzv.transport.wire_pb2 import DESCRIPTOR

    found = {"descriptor": base64.b64encode(DESCRIPTOR.serialized_pb).decode()}
    frames = wire.Frames(found["descriptor"])

    def talk(at_server, at_client):
        turns, same = [], ["pair.toml", "--insecure", "--out", "wire"]
        same += ["--set", "data.matching=plain"]
        with baseline.free_address() as address, contextlib.ExitStack() as stack:
            words = ["-m", "dpzv", "server", *same, "--listen", address, *at_server]
            server = stack.enter_context(subprocess.Popen([sys.executable, *words]))
            with wire.calling(address, "bank") as ask:

                def relay(name, request):
                    answer = ask(request)
                    turns.append([frames.read(request), frames.read(answer)])
                    return answer

                with wire.serving(relay) as relayed:
                    command("client", *same, "--name", "bank", "--server", relayed, *at_client)
        assert server.returncode == 0
        return turns

    found["train"] = talk([], [])
    found["result"] = read_result("wire")
    found["predict"] = talk(["--predict", "new/server.csv"], ["--predict", "new/bank.csv"])
    found["scores"] = pd.read_csv("wire/server/scores.csv").to_dict("list")
    return found


def candidates(schema, definitions, key):
    """Each key of a JSON schema with its choices, its bounds, and a few values of its type."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    inner = schema.get("additionalProperties")
    if "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from candidates(option, definitions, key)
    elif "properties" in schema:
        for name, part in schema["properties"].items():
            yield from candidates(part, definitions, f"{key}.{name}".lstrip("."))
    elif isinstance(inner, dict) and "$ref" in inner:
        yield from candidates(inner, definitions, f"{key}.a")
    elif schema.get("type") != "null":
        usual = {
            "string": ["id"],
            "boolean": [True, False],
            "integer": [1, 100],
            "number": [1, 0.5, 1e-5, float("inf")],
            "array": [
                ["a", "b"],
                [1, 2],
                "a",
                1,
                *([v] for v in schema.get("items", {}).get("enum", [])),
            ],
            "object": [{"a": 1.0}, {"a": "b"}],
        }.get(schema.get("type"), [{}])
        bounds = [schema[end] for end in ("minimum", "maximum") if end in schema]
        named = _NAMED.get(key.rpartition(".")[2], [])
        yield key, schema.get("enum") or [*usual, *bounds, *named]


_METHODS = ["dpzv", "frozen", "split", "vafl", "zoo-vfl", "czofo", "label-rr"]
_NAMED = {  # choices that a validator knows, and the JSON schema does not
    "method": _METHODS,
    "methods": [_METHODS],
    "device": ["auto", "cpu", "cuda", "cuda:1"],
    "head": ["module:factory"],
    "encoder": [
        *("linear", "mlp", "cnn", "vision", "text", "module:factory"),
        *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    ],
}


def public_surface():
    import dpzv
    from dpzv.audits.language.options import LanguageOptions
    from dpzv.audits.options import Options
    from dpzv.config import Config
    from dpzv.data.catalogue import DATASETS
    from dpzv.finetuning.config import FinetuneConfig
    from dpzv.sweeps.spec import Spec

    _NAMED["dataset"] = list(DATASETS)
    keys = {}
    schemas = Config, FinetuneConfig, Options, LanguageOptions, Spec
    for kind, model in zip(surface.FILES, schemas, strict=True):
        schema = model.model_json_schema()
        every = candidates(schema, schema.get("$defs"), "audit" * ("audit" in kind))
        keys[kind] = {
            key: [
                v
                for v in dict(zip(map(repr, values), values, strict=True)).values()
                if not surface.refusals(kind, {key: v})
            ]
            for key, values in every
        }
        assert all(keys[kind].values()), keys[kind]
    functions = (name for name in dpzv.__all__ if name.islower())
    return {
        "commands": {name: surface.flags(name) for name in surface.commands()},
        "functions": {name: surface.signature(getattr(dpzv, name)) for name in functions},
        "keys": keys,
    }


def write_json(path, document, root):
    """A line for each entry of the second level, so that the file is short and still searchable."""

    def lines(part):
        if not isinstance(part, dict | list):
            return json.dumps(part)
        if isinstance(part, list):
            return "[\n" + ",\n".join(map(json.dumps, part)) + "\n]"
        return "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in part.items()) + "\n}"

    text = "{" + ",\n".join(f'"{key}": {lines(part)}' for key, part in document.items()) + "}\n"
    path.write_text(text.replace(str(root), baseline.PLACEHOLDER))


def record():
    import dpzv

    root = Path.cwd()
    assert Path(dpzv.__file__).is_relative_to(root.parent)
    write_inputs()
    store_runs()
    shutil.rmtree(RECORDED, ignore_errors=True)
    baseline.copy_tree(root, RECORDED / "stored", root, baseline.PLACEHOLDER)
    for path in filter(Path.is_file, RECORDED.rglob("*")):
        assert str(root.parent).encode() not in path.read_bytes(), path
    for name, make in (
        ("expected", expectations),
        ("wire", conversations),
        ("surface", public_surface),
    ):
        write_json(RECORDED / f"{name}.json", make(), root)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        record()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if not baseline.unpack_release(scratch):
                sys.exit(f"git does not have the commit {baseline.COMMIT} here")
            (work := Path(scratch, "work")).mkdir()
            environment = os.environ | {"PYTHONPATH": scratch, "OMP_NUM_THREADS": "1"}
            script = [sys.executable, HERE / "record.py", "--inside"]
            sys.exit(subprocess.run(script, cwd=work, env=environment).returncode)
