import re
from pathlib import Path

from shardkv.config.reader import read_settings
from shardkv.config.reference import help_text, with_reference

ROOT = Path(__file__).parents[2]


def test_the_reference_page_is_current():
    page = (ROOT / "docs/configuration.md").read_text()
    assert page == with_reference(page), (
        "run: uv run python -m shardkv.config.reference docs/configuration.md"
    )


def test_help_gives_syntax_meaning_and_default():
    assert "  --databases N\n      Number of dbs. Default: 16\n" in help_text()


def test_the_sample_file_works_with_its_examples_switched_on(tmp_path):
    sample = (ROOT / "deploy/shardkv.conf").read_text()
    (tmp_path / "all.conf").write_text(re.sub(r"(?m)^# (?=[a-z])", "", sample))
    settings, inert = read_settings([str(tmp_path / "all.conf")])
    assert (settings.db_name, inert) == ({0: "queue", 1: "cache"}, [])
