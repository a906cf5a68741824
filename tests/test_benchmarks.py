"""The benchmark command runs. Its times are not judged here."""

import json

from support.pages import ROOT


def test_the_rows_that_need_no_gpu(site, monkeypatch):
    monkeypatch.chdir(ROOT)
    result = site.python("-m", "benchmarks", "dispatch", "--json", site.folder / "rows.json")
    assert result.returncode == 0, result.stderr
    rows = json.loads((site.folder / "rows.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["dispatch of rms_norm", "dispatch of rope"]
