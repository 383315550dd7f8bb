import json
from urllib.parse import quote, quote_plus

import pytest
from ray.exceptions import RayError

from aro_cluster.tune.cluster import launches
from aro_cluster.tune.cluster.placing import cause_of
from aro_datasets.redaction import redacted

SECRET = "/q8Zr+é'w\"x\\ 41="
KEY = "-----BEGIN KEY-----\nb3BlbnNzaC1rZXk+/djEAAAAABG5v\nQyNTUxOQAAACD\nZz=\n-----END KEY-----\n"
NAMES = """ROBOFLOW_KEY SSH_PRIVATE_KEY PGPASSWORD github_token wandbApiKey hfToken APIKEY MYSQL_PWD DB_PASS
AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY GITHUB_PAT API_KEY_2 TOKEN_PROD CLIENTSECRET api-key
SMTP_PASSWD myKeyProd PASSPHRASE PWD_DB ADMIN_PASSCODE"""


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
        ("METRIC_KEY", "map50_95"),
        ("MONKEY", "baboon"),
        ("AUTH_METHOD", "password"),
        ("KEYBOARD", "german"),
        ("RAY_AUTH_MODE", "disabled"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/gone/credentials"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
    ],
)
def test_an_ordinary_value_is_left(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redacted(value) == value


@pytest.mark.parametrize(
    ("name", "value", "part"),
    [
        ("DATABASE_URL", "postgres://me:hunter%2F22@db/x", "hunter/22"),
        ("https_proxy", "http://me:hunter22@proxy:3128", "hunter22"),
        ("API_KEYS", "0123456789abcdef,fedcba9876543210", "fedcba9876543210"),
        ("AUTHORIZATION", "Bearer 0123456789abcdef", "0123456789abcdef"),
        ("CREDENTIALS", '{"user": "me", "secret": "0123456789abcdef"}', "0123456789abcdef"),
    ],
)
def test_a_part_of_a_value_is_masked(monkeypatch, name, value, part):
    monkeypatch.setenv(name, value)
    assert redacted(f"refused {part}") == "refused ***"


@pytest.mark.parametrize(
    "text",
    [
        "s3://***@host/bucket",
        "redis://***@host:6379/0",
        "'https://host/ds/a?key=***' failed",
        "https://host/a?X-Amz-Expires=60&X-Amz-Signature=***&b=1",
    ],
)
def test_secrets_in_urls_are_masked_without_a_variable(text):
    assert [redacted(text.replace("***", each)) for each in ("me:a/b+c", "me:p@ss", "abc")] == [text] * 3


@pytest.mark.parametrize(
    "text", ['{"url":"http://host","by":"me@host"}', "http://host:9000/a/b@2x.png", "https://host/@me?page=2"]
)
def test_other_urls_are_left(text):
    assert redacted(text) == text


def test_a_password_may_hold_a_quote():
    assert redacted('ftp://me:a"b@host') == "ftp://***@host"


def test_a_failed_launch_is_masked_before_it_is_cut(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "s3 cr3t" * 100)
    monkeypatch.setattr(launches, "failed_launches", list)
    (failed := launches.FailedLaunches())._add("gpu", "refused " + "s3 cr3t" * 100)
    assert failed.causes[0].endswith("gpu: refused ***")


def test_a_cause_is_masked_before_it_is_cut(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "s3cr3t" * 100)
    assert cause_of(RayError("refused " + "s3cr3t" * 100)) == "RayError: refused ***"
