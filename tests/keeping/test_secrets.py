"""A key reaches the user's code, and nothing else."""

import contextlib
import json
import os
import warnings
from pathlib import Path

import pytest
from below_flow import evaluate, train, train_to
from prefect import get_client
from runs import brief, cli, files_in, metrics

from rllib_lite import flows, load_config, load_policy
from rllib_lite.arguments.placeholders import resolved
from rllib_lite.config import Config
from rllib_lite.config.loading import config_text
from rllib_lite.config.schedules import load_schedules
from rllib_lite.errors import Error, InputError
from rllib_lite.errors.redaction import hide, redacted
from rllib_lite.flows import deployments
from rllib_lite.jobs.exports import export_run
from rllib_lite.reports.html.comparison import write_report

KEY = "${secret:SERVICE_KEY}"
MODEL = f"model={{id: 'users_code:Licensed', kwargs: {{password: '{KEY}'}}}}"
RANDOM = "q7Zp2LmX9vRt4KwB"


@pytest.fixture
def marker(monkeypatch):
    """The key, which no earlier test of this process has had masked."""
    key = f"marker{os.urandom(8).hex()}"
    monkeypatch.setenv("SERVICE_KEY", key)
    return key


def service(*overrides, **kwargs):
    return brief("users_code:Service", *overrides, **{"api_key": KEY, **kwargs})


@pytest.mark.parametrize(
    ("kwargs", "line"),
    [
        ({"api_key": "abc"}, 'api_key: "${secret:API_KEY}"'),
        ({"password": "hunter2"}, "'env.kwargs.password=${secret:PASSWORD}'"),
        ({"token": "abc"}, "${secret:TOKEN}"),
        ({"db": {"clientSecret": "abc"}}, "env.kwargs.db.clientSecret=${secret:CLIENT_SECRET}"),
        ({"headers": {"X-Api-Key": "abc"}}, 'X-Api-Key: "${secret:X_API_KEY}"'),
        ({"headers": {"Authorization": "Bearer abc"}}, "${secret:AUTHORIZATION}"),
        ({"api_keys": ["abc"]}, "${secret:API_KEYS}"),
        ({"broker_token": RANDOM}, "${secret:BROKER_TOKEN}"),
        ({"key": RANDOM}, "${secret:KEY}"),
        ({"url": "postgres://abc:abc@db/x"}, "postgres://abc:${secret:URL_SECRET}@db/x"),
        ({"url": "https://a.org/?q=1&api_key=abc"}, "?q=1&api_key=${secret:URL_SECRET}"),
        ({"api_keys": {"binance": "abc"}}, "binance: "),
        ({"dbpassword1": 12345678}, "${secret:DBPASSWORD}"),
        ({"auth": ["me", "abc"]}, "${secret:AUTH}"),
        ({"args": ["--password=abc"]}, "--password=${secret:ARGS_SECRET}"),
        ({"url": "postgres://me:ab/c@db/x"}, "me:${secret:URL_SECRET}@db/x"),
        ({"dsn": "host=db password=abc"}, "host=db password=${secret:DSN_SECRET}"),
    ],
    ids=str,
)
def test_a_literal_credential_is_refused_with_the_line_to_write(kwargs, line):
    with pytest.raises(InputError, match="looks like a credential") as refusal:
        brief("CartPole-v1", **kwargs)
    message = str(refusal.value)
    assert line in message
    assert not [text for text in ("abc", "hunter2", RANDOM) if text in message.replace("//abc", "")]


@pytest.mark.parametrize(
    "override",
    [
        "model={id: 'a:B', kwargs: {api_key: hunter2}}",
        "env.wrappers=[{'a:B': {api_key: hunter2}}]",
        "evaluation.env.kwargs.api_key=hunter2",
        "evaluation.env.wrappers=[{'a:B': {api_key: hunter2}}]",
        "algorithm={type: 'users_code:Remote', api_key: hunter2}",
        "cluster.address=ray://me:hunter2@head:10001",
        "env.problems=https://me:hunter2@example.com/a.csv",
    ],
)
def test_no_part_of_a_config_takes_one(override):
    with pytest.raises(InputError, match=r"credential|address with a password") as refusal:
        brief("CartPole-v1", override)
    assert "hunter2" not in str(refusal.value)


def test_a_config_that_is_built_in_python_is_refused_too():
    with pytest.raises(ValueError, match="looks like a credential") as refusal:
        Config(env={"id": "CartPole-v1", "kwargs": {"api_key": RANDOM}})
    assert RANDOM not in str(refusal.value)


def test_ordinary_settings_pass():
    kwargs = {
        "pad_token": "<|endoftext|>",
        "eos_token": "end_of_text_marker_2",
        "answer_token": "Yes",
        "sort_key": "timestamp_2024_utc",
        "key": "price",
        "filter_keys": ["robot0_eef_pos", "robot0_eye_in_hand_image", "closePriceMovingAverage20"],
        "s3_key": "data/2024/prices_v2.parquet",
        "tokens": ["BTC-USDT-PERP1"],
        "private_key": "~/.ssh/id_rsa",
        "page": "http://localhost:8000?email=a@b.com",
        "obs_keys": ["joint_position_1"],
        "max_tokens": 5,
        "token": None,
        "password": "",
        "tokenizer": "gpt2",
        "api_key_env": "MY_KEY",
        "token_file": "token.txt",
        "credentials": "service-account-2024.json",
        "secret_word": "apple",
        "url": "https://me@example.com:8080/a?b=c",
    }
    assert resolved(brief("CartPole-v1", **kwargs).env.kwargs) == kwargs
    assert resolved(brief("a:B", token="${literal:{BTC}}").env.kwargs) == {"token": "{BTC}"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.kwargs.a=${secret:my key}", "placeholder that cannot be read"),
        ("env.kwargs={a: ${secret:KEY}}", "needs quotes"),
        ("env.id=${secret:KEY}", "works only among the arguments of your own code"),
        ("env.kwargs.a=${secret:UNSET_KEY}", "environment variable UNSET_KEY is not set"),
    ],
)
def test_a_placeholder_that_cannot_work_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        train(brief("users_code:Prices", override), "run")
    assert not Path("run").exists()


def test_a_schedule_needs_its_secret_when_it_is_served(marker, monkeypatch):
    Path("a.yaml").write_text(config_text(service()))
    Path("schedules.yaml").write_text("[{name: a, config: a.yaml, interval: 1d}]")
    assert load_schedules(Path("schedules.yaml"))
    monkeypatch.delenv("SERVICE_KEY")
    with pytest.raises(InputError, match=r"schedule 1: .*SERVICE_KEY is not set"):
        load_schedules(Path("schedules.yaml"))


def test_a_rotated_or_renamed_key_continues_the_run(marker, monkeypatch):
    unfinished = train_to(1, service(MODEL))
    for variable in ("SERVICE_KEY", "NEW_NAME"):
        monkeypatch.setenv(variable, "the-rotated-key")
    renamed = "${secret:NEW_NAME}"
    finished = train(service(MODEL.replace(KEY, renamed), api_key=renamed))
    assert (finished["run_dir"], finished["status"]) == (unfinished["run_dir"], "finished")
    assert load_policy(finished["run_dir"]).act([0]) in (0, 1)
    assert evaluate(finished["run_dir"], 2)["mean_return"] == 1


def test_an_algorithm_gets_its_key_and_no_checkpoint_does(marker):
    config = service(f"algorithm={{type: 'users_code:Remote', api_key: '{KEY}'}}")
    train_to(1, config, "run")
    train(config, "run")
    assert [line["calls"] for line in metrics(Path("run"))] == [1, 2]
    assert not [path for path, content in files_in("run").items() if marker.encode() in content]


def test_masking_finds_escaped_secrets_and_spares_other_words():
    hide("p@ss/w'ord\\9")
    hide("xq")
    text = r"""'p@ss/w\'ord\\9"' p%40ss%2Fw%27ord%5C9 "p@ss/w'ord\\9" xq xquery ftp://a:b@c"""
    assert redacted(text.partition(" ")[2]) == '*** "***" *** xquery ftp://a:***@c'


def test_a_python_warning_is_masked(marker):
    service()
    assert marker not in warnings.formatwarning(f"slow {marker}", UserWarning, "env.py", 1)


def test_a_credential_in_a_form_is_refused_and_taken_out_of_the_flow_run(prefect):
    overrides = ["seed=1", f"env.kwargs.api_key={RANDOM}"]
    state = deployments.train(overrides=overrides, return_state=True)
    assert "looks like a credential" in state.message
    with get_client(sync_client=True) as client:
        stored = client.read_flow_run(state.state_details.flow_run_id).parameters
    assert stored["overrides"] == ["seed=1", "env.kwargs.api_key=***"]


@pytest.mark.slow
def test_a_marker_reaches_no_file_database_or_output(
    marker, prefect, ray_cluster, tmp_path, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    url = f"postgres://me:{KEY}@db/prices"
    config = service(MODEL, "loggers=mlflow", url=url)
    outputs = [flows.train(config, "run")]
    outputs.append(flows.sweep(config, {"algorithm.epochs": [1, 2]}, [0], "sweep"))
    outputs.append(flows.retrain(config, "job"))
    failing = [
        lambda: flows.train(service("rollout.workers=1", "faults.retries=1", fails="later"), "ray"),
        lambda: flows.train(service(fails="at once"), "at-once"),
        lambda: flows.train(service(unknown=1), "refused"),
        lambda: flows.retrain(service(fails="later"), "job", from_champion=False),
    ]
    for command in failing:
        with pytest.raises(Error) as failure:
            command()
        outputs.append(failure.getrepr(style="native"))
    assert "key=*** is away" in str(outputs[3])
    outputs.append(flows.sweep(service(fails="later"), {}, [0], "failing-sweep"))
    write_report([Path("run"), Path("sweep"), Path("job"), Path("ray")], Path("report.html"))
    export_run("run", Path("policy.onnx"))
    for command in (["show", "ray"], ["train", "run/config.yaml", "--dry-run", "--json"]):
        done = cli(*command)
        outputs.append(done)
        assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["config"]["env"]["kwargs"]["url"] == url

    assert marker not in "".join(map(str, [*outputs, *capfd.readouterr(), caplog.text]))
    import ray

    ray_folder = ray._private.worker._global_node.get_session_dir_path()
    searched = []
    for folder in (tmp_path, os.environ["PREFECT_HOME"], ray_folder):
        for path in Path(folder).rglob("*"):
            assert marker not in path.name
            with contextlib.suppress(OSError):  # Sockets, and files that come and go.
                assert marker.encode() not in path.read_bytes(), path
                searched.append(path.name)
    assert {"mlflow.db", "prefect.db", "history.json", "state.safetensors"} <= set(searched)


def test_a_config_keeps_its_placeholders(marker):
    Path("a.yaml").write_text(config_text(service()))
    assert load_config("a.yaml").env.kwargs == {"api_key": KEY}
