"""The package as a user gets it: outside the checkout, in a site-packages that cannot be written."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from servecheck.conformance.settings import SUITES
from servecheck.reference.files import read_files
from tests.support import ROOT, respecting_permissions

pytestmark = pytest.mark.install

USERS_CONFTEST = """
import pytest

@pytest.fixture
def session():
    return "the user's own"
"""


def call(*command, cwd=None):
    ours = "PYTHON", "PYTEST", "PIP_COMPILE"  # a user's pip compiles what it installs, though tox's does not
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip is given, made from the work tree's files as a commit would hold them."""
    folder = tmp_path_factory.mktemp("sources")
    repo = folder / "repo"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repo / name, follow_symlinks=False)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for words in ("init",), ("add", "."), ("commit", "-m", "Snapshot"):
        call(*git, *words, cwd=repo)
    call(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", folder, repo)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{repo.as_uri()}"}


@pytest.fixture(scope="module")
def venv(tmp_path_factory, sources):
    """It has the dependencies, and none of the extras."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", sources["wheel"])
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def installed(request, venv, sources):
    """The words that start one of the installed programs."""
    call(venv / "bin/pip", "install", "--force-reinstall", "--no-deps", sources[getattr(request, "param", "wheel")])
    call("chmod", "-R", "a-w", venv)
    yield lambda program: [*respecting_permissions(), venv / "bin" / program]
    call("chmod", "-R", "u+w", venv)


def test_the_wheel_holds_one_package_with_all_its_data(sources):
    names = set(zipfile.ZipFile(sources["wheel"]).namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"servecheck"}
    folders = {part: ROOT / part for part in ("spec", "vectors", "reference", "conformance")}
    folders["reports"] = ROOT / "servecheck/reports"
    wanted = {f"servecheck/{part}/{name}" for part, folder in folders.items() for name in read_files(folder)}
    assert sorted(name for name in wanted - names if "__pycache__" not in name) == []


@pytest.mark.parametrize("installed", ["sdist", "git"], indirect=True)
def test_other_sources_install_the_wheels_files(installed, sources, venv, tmp_path):
    """The C core is compiled anew, so it is tested by the suites that use it."""
    [site], wheel = venv.glob("lib/*/site-packages"), zipfile.ZipFile(sources["wheel"])
    names = [name for name in wheel.namelist() if name.startswith("servecheck/") and not name.endswith((".so", "/"))]
    assert names and [name for name in names if (site / name).read_bytes() != wheel.read(name)] == []
    call(*installed("servecheck"), "run", "cache", "trace", "--strict", cwd=tmp_path)


def test_every_suite_passes(installed, tmp_path):
    output = call(*installed("servecheck"), "run", "--strict", "--html", "report.html", cwd=tmp_path)
    assert all(f"{suite}: the reference" in output for suite in SUITES)
    call(*installed("servecheck"), "vectors", "check", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_runs_under_plain_pytest_beside_a_users_tests(installed, tmp_path, suite):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\nfilterwarnings = error\n")
    (tmp_path / "conftest.py").write_text(USERS_CONFTEST)
    (tmp_path / "test_mine.py").write_text('def test_mine(session):\n    assert session == "the user\'s own"\n')
    output = call(*installed("pytest"), "test_mine.py", "--pyargs", f"servecheck.conformance.{suite}", cwd=tmp_path)
    assert f"servecheck: {suite} tests the reference" in output


def test_a_run_writes_nothing_where_it_could(venv, tmp_path):
    before = set(venv.rglob("*"))
    call(venv / "bin/servecheck", "run", "dspk", "codec", cwd=tmp_path)
    assert (set(venv.rglob("*")) - before, list(tmp_path.iterdir())) == (set(), [])
