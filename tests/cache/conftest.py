import pytest

from servecheck import cli


@pytest.fixture
def run_cache(tmp_path, monkeypatch, capsys):
    """Runs `servecheck cache` in this process, in a scratch folder. Returns the exit code, stdout and stderr.

    An argument that is a string is split at spaces. Put it in a list to pass it whole.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = ["cache"]
        for each in arguments:
            words += each.split() if isinstance(each, str) else each if isinstance(each, list) else [str(each)]
        return cli.main(words), *capsys.readouterr()

    return run
