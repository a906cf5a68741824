"""The distributions as wheels and as git URLs, made from a copy of the working tree."""

import shutil
import subprocess
import sys

from support.pages import ROOT

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
PROJECTS = {"core": "core"} | {name: f"plugins/{name}" for name in PLUGINS}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def copy_source(folder):
    for project in PROJECTS.values():
        shutil.copytree(ROOT / project, folder / project, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def build_wheels(source, folder, names=PROJECTS):
    """Each through its source distribution, as `make wheels` does."""
    for name in names:
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / name, source / PROJECTS[name])
    return {name: next((folder / name).glob("*.whl")) for name in names}


def git_urls(source):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command)
    return {name: f"git+{source.as_uri()}#subdirectory={project}" for name, project in PROJECTS.items()}
