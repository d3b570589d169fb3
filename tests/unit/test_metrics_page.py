"""What is read from a controller pod's /metrics."""

import re
from pathlib import Path

import pytest

import ballast
from ballast.discovery.metrics import read_page
from ballast.model.snapshot import Sample
from tests.support.scraping import page
from tests.support.world import server_of

A = server_of("a")


def read(*lines):
    return read_page("\n".join(lines).encode())


@pytest.mark.parametrize("ending", ["\n", "\r\n", " 1800000000000\n"])
def test_a_page(ending):
    text = "# HELP argocd_app_info Information.\n" + page({"a": "1.5e+06"}, {"a": 7.5})
    one = frozenset({A})
    assert read(text.replace("\n", ending)) == Sample(
        {A: 1_500_000}, {A: 7.5}, one, one, cache_ages={A: 120}, applications=1
    )


def test_reconcile_time_is_summed_over_namespaces_and_spellings():
    sample = read(
        f'argocd_app_reconcile_sum{{dest_server="{A}",namespace="x"}} 1',
        f'argocd_app_reconcile_sum{{dest_server="{A}",namespace="y"}} 2',
        f'argocd_app_reconcile_sum{{dest_server="{A}/",namespace="y"}} 4',
        f'argocd_app_reconcile_count{{dest_server="{A}",namespace="x"}} 8',
        f'argocd_app_reconcile_bucket{{dest_server="{A}",namespace="x",le="1"}} 16',
    )
    assert sample.reconcile_totals == {A: 7}


@pytest.mark.parametrize(
    "text", ["x,server=", r"x\",dest_server=\"https://b.invalid", "} 5", "\\\\", "é"]
)
def test_another_label_cannot_pass_for_the_server(text):
    line = f'argocd_app_info{{dest_namespace="{text}",dest_server="{A}",repo="{text}"}} 1'
    assert read(line).claimed == {A}


def test_an_escaped_server_is_unescaped():
    assert read(r'argocd_app_info{dest_server="https://a/\"x\\"} 1').claimed == {'https://a/"x\\'}


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-3", "1e308", "many", ""])
def test_an_impossible_value_is_no_data(value):
    assert read(f'argocd_cluster_api_resource_objects{{server="{A}"}} {value}') == Sample()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", b"\xff\x00", b'argocd_app_info{dest_server="",name="x"} 1']
)
def test_a_page_that_names_no_cluster(content):
    assert read_page(content) == Sample()


@pytest.mark.parametrize(("good", "bad"), [("} 120", "} -1"), ('invalid"} 1\n', 'invalid"} 0\n')])
def test_a_cache_that_is_filling_or_failed_to_fill_does_not_count(good, bad):
    sample = read(page({"a": 40}).replace(good, bad))
    assert sample.claimed == {A} and not sample.cached


def test_a_server_that_ends_in_a_line_break_is_the_same_as_in_its_secret():
    assert read(rf'argocd_app_info{{dest_server="{A}\n"}} 1').claimed == {f"{A}\n"}


def test_no_pattern_uses_what_python_3_11_2_gets_wrong():
    """Possessive quantifiers and atomic groups, which a newer Python would run without a fault."""
    sources = Path(ballast.__file__).parent.rglob("*.py")
    assert not [each.name for each in sources if re.search(r"[*+?]\+|\(\?>", each.read_text())]
