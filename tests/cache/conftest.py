import pytest

from servecheck import cli


@pytest.fixture
def run_cache(tmp_path, monkeypatch, capsys):
    """Runs `servecheck cache WORDS` in this process, in a scratch folder. Returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = cli.main(
            ["cache", *(part for word in words for part in (word.split() if isinstance(word, str) else [str(word)]))]
        )
        return code, *capsys.readouterr()

    return run
