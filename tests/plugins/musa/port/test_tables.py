"""The tables are consistent, and spell names as the vendor's own lists do."""

import json
import os
import re
from pathlib import Path

import pytest

from opdock_musa.port import names, port_source

NEWER_THAN_THE_LISTS = re.compile(r"nccl|.*(fp8|_8F_)|__NV_(E4M3|E5M2|SATFINITE)")


def test_every_name_is_ported_once_and_to_a_name_of_its_own():
    table = names.GLOBALS | names.TORCH_MEMBERS
    assert len(set(table.values())) == len(table) and not set(table.values()) & set(table)
    assert port_source(";".join(table)).text.split(";") == list(table.values())


def test_every_header_is_ported_once():
    assert [new for new in names.HEADERS.values() if names.header(new)] == []


@pytest.mark.parametrize(("variable", "least"), [("MUSA_NAMES", 1800), ("MUSA_INCLUDES", 30)])
def test_spelling_is_the_vendors(variable, least):
    if not (path := os.environ.get(variable)):
        pytest.skip(f"{variable} names no copy of torch_musa's list (general.json for names, include.json for headers)")
    vendors = json.loads(Path(path).read_bytes())
    ours = names.SDK if variable == "MUSA_NAMES" else {k: v for k, v in names.HEADERS.items() if "/" not in k}
    listed = {old: new for old, new in ours.items() if not NEWER_THAN_THE_LISTS.match(old)}
    assert len(listed) > least and listed == {old: vendors.get(old) for old in listed}
