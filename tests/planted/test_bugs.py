import pytest
from planted.bugs import BUGS
from support.jobs import ROOT


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_still_has_exactly_one_place(name):
    assert (ROOT / BUGS[name].file).read_text().count(BUGS[name].right) == 1
