import json
from urllib.parse import quote, quote_plus

import pytest
from ray.exceptions import RayError

from aro_cluster.tune.placing import cause_of
from aro_datasets.redaction import redacted

SECRET = "/q8Zr+é'w\"x\\ 41="
KEY = "-----BEGIN KEY-----\nb3BlbnNzaC1rZXk+/djEAAAAABG5v\nQyNTUxOQAAACD\nZz=\n-----END KEY-----\n"
NAMES = """ROBOFLOW_KEY SSH_PRIVATE_KEY PGPASSWORD github_token wandbApiKey hfToken APIKEY MYSQL_PWD DB_PASS
AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY GITHUB_PAT API_KEY_2 TOKEN_PROD CLIENTSECRET api-key
SMTP_PASSWD myKeyProd PASSPHRASE"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_masked_whatever_the_form_of_its_name(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    assert redacted(f"refused {SECRET}.") == "refused ***."


@pytest.mark.parametrize("secret", [SECRET, KEY])
@pytest.mark.parametrize(
    "quoted", [str, repr, json.dumps, quote, quote_plus, lambda text: repr(text.encode()), str.strip]
)
def test_a_quoted_secret_is_masked(monkeypatch, secret, quoted):
    monkeypatch.setenv("DEPLOY_KEY", secret)
    assert redacted(quoted(secret)).strip("b'\"") == "***"


def test_one_line_of_a_key_is_masked(monkeypatch):
    monkeypatch.setenv("DEPLOY_KEY", KEY)
    assert redacted(f"bad line: {KEY.splitlines()[1]}") == "bad line: ***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "/gone/folder"),
        ("OLDPWD", "/gone/folder"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "bert-base"),
        ("MAX_TOKENS", "1000000"),
        ("KEYBOARD", "german"),
        ("RAY_AUTH_MODE", "disabled"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/gone/credentials"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
    ],
)
def test_an_ordinary_value_is_left(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redacted(value) == value


def test_a_cause_is_masked_before_it_is_cut(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "s3cr3t" * 100)
    assert cause_of(RayError("refused " + "s3cr3t" * 100)) == "RayError: refused ***"
