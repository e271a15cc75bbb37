import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ["api", "eventstore", "integrations", "migrations", "projections", "recorder"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(checkout, folder, *options):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *options, checkout)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_holds_the_source_under_one_name(wheel):
    source = {
        "firstcause/__init__.py",
        "firstcause/__main__.py",
        "firstcause/adapter.py",
        "firstcause/py.typed",
    } | {
        f"firstcause/{path.relative_to(ROOT).as_posix()}"
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == source


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"), "--wheel")


def test_the_wheel_holds_every_source_file_under_the_one_name(wheel):
    assert_holds_the_source_under_one_name(wheel)


def test_so_does_a_wheel_built_from_the_sdist(tmp_path):
    assert_holds_the_source_under_one_name(build_wheel(ROOT, tmp_path))


def test_so_does_a_wheel_built_where_git_wrote_the_symlinks_as_text_files(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for folder in SOURCE_FOLDERS:
        link = checkout / "src" / "firstcause" / folder
        link.unlink()
        link.write_text(f"../../{folder}")
    assert_holds_the_source_under_one_name(build_wheel(checkout, tmp_path / "dist", "--wheel"))


def test_the_demo_runs_from_an_install_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    imported = run(sys.executable, "-c", "import firstcause; print(firstcause.__file__)", **outside)
    assert Path(imported.strip()).is_relative_to(site)
    assert "first cause" in run(site / "bin" / "firstcause", "demo", **outside).lower()
