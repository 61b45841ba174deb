import re
from pathlib import Path

import pytest

from averager.config.address import Address
from averager.config.settings import OPTIONS, PeerSettings
from averager.config.sources import VARIABLES, serve_settings, variable_warnings
from averager.errors import ConfigError
from tests.support import SECRET

MANUAL = Path(__file__).parents[2] / "docs" / "settings.md"


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "averager.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


def test_by_default_only_loopback_is_served_and_no_dashboard():
    settings = serve_settings(None)
    assert (settings.listen, settings.http, settings.log_format) == (("127.0.0.1", 7700), None, "text")


def test_flags_win_over_variables_and_variables_over_the_file(config, monkeypatch):
    monkeypatch.setenv("AVERAGER_CONFIG", config('name = "file"\nbandwidth = 1\nsilence = 1\njoin = ["127.0.0.2"]'))
    monkeypatch.setenv("AVERAGER_NAME", "variable")
    monkeypatch.setenv("AVERAGER_BANDWIDTH", "2")
    monkeypatch.setenv("AVERAGER_SILENCE", "")
    monkeypatch.setenv("AVERAGER_JOIN", "127.0.0.3, [::1]:7701")

    peer = serve_settings(None, name="flag", bandwidth=None)

    assert (peer.name, peer.bandwidth, peer.silence) == ("flag", 2, 1)
    assert peer.join == (Address("127.0.0.3", 7700), Address("::1", 7701))


def test_the_dashboards_names_come_from_any_source(config, monkeypatch):
    path = config('http_allow_host = ["Lab.example", "b.example:443"]')
    assert serve_settings(path).http_allow_host == ("lab.example", "b.example")
    monkeypatch.setenv("AVERAGER_HTTP_ALLOW_HOST", "c.example, d.example")
    assert serve_settings(path).http_allow_host == ("c.example", "d.example")
    with pytest.raises(ConfigError, match=r"^--http-allow-host: .*found 'https://lab\.example/'"):
        serve_settings(path, http_allow_host=["https://lab.example/"])


def test_the_kept_runs_come_from_any_source(config, monkeypatch):
    assert serve_settings(config('keep = "a, b"')).keep == ("a, b",)
    path = config('keep = ["a", "b", "a"]')
    assert serve_settings(path).keep == ("a", "b")
    monkeypatch.setenv("AVERAGER_KEEP", "c, d,")
    assert serve_settings(path).keep == ("c", "d")
    with pytest.raises(ConfigError, match=r"^--keep.* may have 16 names, found 17"):
        serve_settings(path, keep=list("abcdefghijklmnopq"))


def test_a_false_variable_turns_off_the_files_insecure(config, monkeypatch):
    path = config('listen = "0.0.0.0"\ninsecure = true')
    assert serve_settings(path).secret is None

    monkeypatch.setenv("AVERAGER_INSECURE", "False")
    with pytest.raises(ConfigError, match="a secret is needed"):
        serve_settings(path)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param('version = 1\r\nname = "Zürich"\r\nlog_format = "json"\r\n'.encode("utf-8-sig"), id="Notepad"),
        pytest.param('name = "Zürich"\r\nlog_format = "json"\r\n'.encode("utf-16"), id="PowerShell"),
        pytest.param('name\xa0=\xa0"Zürich"\rlog_format = "json"', id="pasted"),
        pytest.param('Name = " Zürich "\nlog-format = "JSON"', id="spelt like a flag"),
    ],
)
def test_usual_forms_of_a_config_are_read(config, content):
    settings = serve_settings(config(content))
    assert (settings.name, settings.log_format) == ("Zürich", "json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('lisen = "127.0.0.1"', "unknown key 'lisen'. Did you mean 'listen'?"),
        ("qqq = 1", "The keys are listen, join"),
        ('log_format = "jsn"', "found 'jsn'. Did you mean 'json'?"),
        ('[serve]\nname = "a"', "keys go at the top level"),
        ("version = 2\nnew_key = 1", "reads version 1 of the format, found 2"),
        ('log_format = "json"\nlog-format = "text"', "log_format is set twice"),
        ("listen = 7700", "listen must be HOST or HOST:PORT"),
        ('join = ["0.0.0.0:7700"]', "cannot be dialled"),
        ('insecure = "maybe"', "insecure must be true or false"),
        ("bandwidth = nan", "bandwidth (Mbit/s) must be a number"),
        ("secret_file = 1", "secret_file must be a path"),
        ('\nsecret_file = "C:\\lab\\secret"', "line 2"),
        ('\nname = "Zürich"'.encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_a_bad_config_is_refused_with_its_path_and_the_cause(config, content, message):
    path = config(content)
    with pytest.raises(ConfigError, match=f"{re.escape(path)}.*{re.escape(message)}"):
        serve_settings(path)


def test_a_missing_config_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read the config file .*absent\.toml"):
        serve_settings(str(tmp_path / "absent.toml"))


def test_an_error_names_the_flag_or_variable_at_fault(monkeypatch):
    with pytest.raises(ConfigError, match=r"^--log-format: "):
        serve_settings(None, log_format="xml")
    monkeypatch.setenv("AVERAGER_HTTP", "localhost:99999")
    with pytest.raises(ConfigError, match=r"^AVERAGER_HTTP: "):
        serve_settings(None)


def test_a_misspelt_variable_gets_a_warning_without_its_value(monkeypatch):
    monkeypatch.setenv("AVERAGER_SECRT", SECRET)
    monkeypatch.setenv("AVERAGER_QQQ", "1")

    assert variable_warnings() == [
        "Ignoring the unknown variable AVERAGER_QQQ.",
        "Ignoring the unknown variable AVERAGER_SECRT. Did you mean 'AVERAGER_SECRET'?",
    ]


@pytest.mark.parametrize("service", ["AVERAGER", "AVERAGER_HTTP"])
def test_variables_that_kubernetes_injects_pass_in_silence(monkeypatch, service):
    before = serve_settings(None)
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_7700_TCP", "PORT_7700_TCP_ADDR"):
        monkeypatch.setenv(f"{service}_{name}", "1")
    monkeypatch.setenv(f"{service}_PORT", "tcp://127.0.0.9:7700")

    assert variable_warnings() == []
    assert serve_settings(None) == before


def test_a_port_that_the_user_set_gets_a_warning(monkeypatch):
    monkeypatch.setenv("AVERAGER_PORT", "7701")
    assert len(variable_warnings()) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_trainers_and_servers_read_a_secret_file_alike(tmp_path, monkeypatch, encoding):
    (tmp_path / "secret").write_bytes(f"{SECRET}\r\n".encode(encoding))
    monkeypatch.setenv("AVERAGER_SECRET_FILE", str(tmp_path / "secret"))

    assert PeerSettings.of().secret == serve_settings(None).secret == SECRET


def test_the_secret_follows_the_same_order_as_other_settings(config, tmp_path, monkeypatch):
    for source in ("file", "flag"):
        (tmp_path / source).write_text(f"{SECRET} {source}")
    path = config('secret_file = "file"')  # beside the config, wherever the command is run
    assert serve_settings(path).secret == f"{SECRET} file"

    monkeypatch.setenv("AVERAGER_SECRET", f"{SECRET} variable\n")
    assert serve_settings(path).secret == f"{SECRET} variable"
    assert serve_settings(path, secret_file=str(tmp_path / "flag")).secret == f"{SECRET} flag"


def test_two_secrets_in_the_environment_are_refused(monkeypatch):
    monkeypatch.setenv("AVERAGER_SECRET", SECRET)
    monkeypatch.setenv("AVERAGER_SECRET_FILE", "elsewhere")
    with pytest.raises(ConfigError, match="Both AVERAGER_SECRET and AVERAGER_SECRET_FILE"):
        serve_settings(None)


@pytest.mark.parametrize(
    ("content", "message"),
    [("\n", "one line, found 0"), ("one\ntwo", "one line, found 2"), ("short", "needs at least 16")],
)
def test_a_bad_secret_file_never_means_no_secret(tmp_path, content, message):
    (tmp_path / "secret").write_text(content)
    with pytest.raises(ConfigError, match=message):
        serve_settings(None, secret_file=str(tmp_path / "secret"))


@pytest.mark.parametrize("line", ['secret = "{}"', 'secret_file = "{}"', "secret = {}"])
def test_a_misplaced_secret_is_refused_and_not_shown(config, line):
    with pytest.raises(ConfigError) as refusal:
        serve_settings(config(line.format(SECRET)))
    assert SECRET not in str(refusal.value)


def test_every_key_and_variable_is_in_the_manual():
    assert {*OPTIONS, *VARIABLES.values()} <= set(re.findall(r"`(\w+)`", MANUAL.read_text(encoding="utf-8")))
