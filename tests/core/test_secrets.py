"""A secret in a target command or in the environment reaches no report."""

import json
import shlex

import pytest

from servecheck.reference import secrets
from servecheck.reference.files import read_files
from tests.support import servecheck


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    secrets.masked("")
    monkeypatch.setattr(secrets, "_patterns", {})


@pytest.mark.parametrize(
    "command",
    [
        "env HF_TOKEN={} worker",
        "env PGPASSWORD='{}' worker",
        "env AWS_SECRET_ACCESS_KEY={} worker",
        "server --api-key {} --port 1",
        "server --api_key={}",
        'server --apiKey "{}"',
        "server -password {}",
        "docker run -e HUGGING_FACE_HUB_TOKEN={} image",
        "docker run --env=HF_TOKEN={} image",
        "sh -c 'cd x && TOKEN={} exec server'",
        "sh -c 'server --hf-token \"{}\"; sleep 1'",
        "curl -H 'Authorization: Bearer {}' localhost",
        'server --config \'{{"api_key": "{}"}}\'',
        "http://localhost/v1?key={}&v=2",
    ],
)
@pytest.mark.parametrize("secret", ["hf_Z9q8+w/x==", "Zq9"])
def test_a_secret_is_masked_however_it_is_passed(command, secret):
    secrets.remember_secrets([command.format(secret)])
    assert secrets.masked(command.format(secret)) == command.format("***")


def test_a_secret_is_masked_however_it_is_quoted_later():
    words = ["server", "--password", 'it\'s a "Z9" one']
    secrets.remember_secrets([shlex.join(words)])
    for text in shlex.join(words), shlex.quote(shlex.join(words)), repr(words), json.dumps(words), words[2]:
        assert "Z9" not in secrets.masked(text)


def test_the_password_in_a_url_is_masked():
    secrets.remember_secrets(["server --hub https://me:Zq9@localhost/x"])
    assert secrets.masked("https://me:Zq9@localhost/x") == "https://me:***@localhost/x"


def test_other_options_stay_as_they_are():
    command = "env TOKENIZERS_PARALLELISM=false s --max-tokens 1000000 --tokenizer gpt2-large --api-key-file secret.txt"
    secrets.remember_secrets([command, "--api-key", "EMPTY"])
    assert secrets.masked(f"{command} EMPTY") == f"{command} EMPTY"


def test_no_report_holds_a_secret_that_the_target_echoes(tmp_path):
    script = 'echo "$HF_TOKEN $INHERITED_KEY $*" >&2; exit 1'
    target = shlex.join(["env", "HF_TOKEN=hf_Zq9first", "sh", "-c", script, "sh", "--api-key", "Zq9second"])
    outputs = "--json", "r.json", "--html", "r.html", "--junit", "r.xml"
    arguments = "run", "--gate-cmd", target, "-k", "gate.accept", "-x", *outputs
    done = servecheck(*arguments, cwd=tmp_path, env={"INHERITED_KEY": "Zq9third"})
    assert done.returncode == 1
    for text in done.stdout, *(data.decode() for data in read_files(tmp_path).values()):
        assert "*** *** --api-key ***" in text
        assert "Zq9" not in text
