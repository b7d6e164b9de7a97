import pytest

from collector.model.errors import InputError
from collector.server.settings import Settings
from tests.daemons import ROOT
from tests.server.settings import settings_from


def test_a_flag_wins_over_a_variable_and_that_over_the_file(tmp_path):
    config = tmp_path / "c.toml"
    config.write_text("max_runs = 1\nmax_depth = 1\nmax_queries = 1\n")
    variables = {"OPCOLLECTOR_MAX_RUNS": "2", "OPCOLLECTOR_MAX_DEPTH": "2"}
    settings = settings_from({"max_runs": "3", "max_depth": None}, variables, config)
    assert (settings.max_runs, settings.max_depth, settings.max_queries) == (3, 2, 1)


def test_a_variable_is_plain_text_and_an_empty_one_is_not_set(tmp_path):
    config = tmp_path / "c.toml"
    config.write_text("max_runs = 7\n")
    variables = {
        "OPCOLLECTOR_MAX_RUNS": "",
        "OPCOLLECTOR_RETAINED_BYTES": "1.5MB",
        "OPCOLLECTOR_LISTEN": "[::1]:9",
        "OPCOLLECTOR_LOG_LEVEL": "DEBUG",
        "OPCOLLECTOR_SHARD": "null",
        "OPCOLLECTOR_SERVER": "a worker's variable, and no setting",
    }
    settings = settings_from({}, variables, config)
    assert (settings.max_runs, settings.retained_bytes, settings.listen) == (7, 1_500_000, "[::1]:9")
    assert (settings.log_level, settings.shard) == ("debug", "null")


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*c\.toml: No such file"):
        settings_from({}, {}, tmp_path / "c.toml")


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    config = tmp_path / "c.toml"
    config.write_bytes(b'\xef\xbb\xbfsnapshot-interval = 5\r\nretained_bytes = "2 MiB"\r\n')
    settings = settings_from({}, {}, config)
    assert (settings.snapshot_interval, settings.retained_bytes) == (5, 2 * 2**20)


@pytest.mark.parametrize(
    ("flags", "variables", "text", "message"),
    [
        ({"snapshot_interval": "-1"}, {}, b"", "--snapshot-interval cannot be '-1'"),
        ({"snapshot_interval": "nan"}, {}, b"", "--snapshot-interval cannot be 'nan'"),
        ({"listen": "7447"}, {}, b"", "--listen cannot be '7447': expected HOST:PORT"),
        ({}, {"OPCOLLECTOR_MAX_RUNS": "many"}, b"", "OPCOLLECTOR_MAX_RUNS cannot be 'many'"),
        ({}, {}, b"snapshot_intervall = 3", "snapshot_intervall in .*c.toml is not a setting"),
        ({"retained_bytes": "1,5GB"}, {}, b"", "--retained-bytes cannot be '1,5GB': expected a size"),
        ({}, {}, b'snapshot_bytes = "256,000,000"', "snapshot_bytes in .* expected a size"),
        ({}, {}, b"retention_days = true", "retention_days in .* cannot be True"),
        ({"data_dir": ""}, {}, b"", "--data-dir cannot be ''"),
        ({}, {}, rb'tls_key = "a\u0000"', "tls_key in .* null character"),
        ({}, {}, b"max_runs = 1\nmax-runs = 2", "max_runs in .* is set again as max-runs"),
        (
            {},
            {},
            b'nats = ["nats://me:secret@host"]',
            "nats in .*c.toml cannot be that: input should be a valid string$",
        ),
        ({"max_runs": "0"}, {"OPCOLLECTOR_MAX_RUNS": "x"}, b"max_runs = -1", "^--max-runs cannot be '0'"),
        ({}, {"OPCOLLECTOR_MAX_RUNS": "x"}, b"max_runs = -1", "^OPCOLLECTOR_MAX_RUNS cannot be 'x'"),
        ({}, {"OPCOLLECTOR_MAX_RUNS": ""}, b"max-runs = -1", "^max-runs in .*c.toml cannot be -1"),
        ({}, {}, b'_env_file = "other"', "_env_file in .* is not a setting"),
        ({}, {}, b"listen = ", "c.toml is not valid TOML"),
        ({}, {}, "max_runs = 3".encode("utf-16"), "c.toml is not UTF-8"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, flags, variables, text, message):
    (tmp_path / "c.toml").write_bytes(text)
    with pytest.raises(InputError, match=message):
        settings_from(flags, variables, tmp_path / "c.toml")


def test_a_bad_setting_stops_the_daemon_before_it_touches_the_disk(cli, tmp_path):
    done = cli("serve", "--data-dir", tmp_path / "d", "--listen", "127.0.0.1:0", "--max-runs", "0", check=False)
    assert (done.returncode, done.stderr.count("\n"), (tmp_path / "d").exists()) == (1, 1, False)
    assert "--max-runs" in done.stderr


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []
