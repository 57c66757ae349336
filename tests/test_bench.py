"""The benchmark runs, rejects incomplete work, and writes its tables. These tests need no peer and assert no time."""

import re
import subprocess
import sys

import pytest
from support import ROOT

BENCH_DIRECTORY = ROOT / "tools" / "bench"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The benchmark needs the resource module.")


@pytest.fixture
def import_module(monkeypatch):
    """Import a benchmark module. Their names are generic, so they are removed from `sys.modules` afterwards."""
    monkeypatch.syspath_prepend(BENCH_DIRECTORY)
    yield __import__
    for path in BENCH_DIRECTORY.glob("[a-z]*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


def run_benchmark(*arguments):
    return subprocess.run([sys.executable, BENCH_DIRECTORY, "--quick", *arguments], capture_output=True, text=True)


def test_comparison_prints_times_and_ratio():
    process = run_benchmark("comparison", "--only", "4 tool turns", "--runners", "callstream", "SDK runner")
    assert process.returncode == 0, process.stderr
    assert re.search(r"^\| 4 tool turns \| CPU( \| [\d.]+ m?s){2} \|$", process.stdout, re.MULTILINE)
    assert re.search(r"^\| 4 tool turns \| CPU \| SDK runner \| [\d.]+x \|$", process.stdout, re.MULTILINE)


def test_write_rejects_a_partial_measurement():
    process = run_benchmark("--write")
    assert process.returncode == 2 and "--write requires complete sections" in process.stderr


def test_every_feature_runs_through_every_interface(import_module, monkeypatch):
    features, harness, workloads = map(import_module, ["features", "harness", "workloads"])
    with harness.open_harness(is_quick=True) as instance:
        for feature in features.FEATURES:
            agent, workload = feature.create_agent(), workloads.Workload(feature.script, 8)
            monkeypatch.setenv("ANTHROPIC_BASE_URL", instance.url + workload.url_path)
            monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
            for interface in harness.INTERFACES:
                features.run_feature(instance, feature, agent, interface)
            workload.verify_calls(len(harness.INTERFACES))


def test_truncation_table_counts_billed_tokens(import_module):
    table = import_module("truncation").build_truncation_table()
    assert "by retry | 2 | 24,096 |" in table and "by resumption | 5 | 20,000 |" in table


def test_incomplete_work_is_rejected(import_module):
    workloads, server = import_module("workloads"), import_module("server")
    workload = workloads.Workload("rows", 0)
    with pytest.raises(RuntimeError, match="0 executed calls differ from the 1 expected"):
        workload.verify_calls()
    with pytest.raises(RuntimeError, match="received 0 input characters, expected 12"):
        workload.verify_stream(workloads.StreamSummary(workloads.ANSWER, 0))
    with pytest.raises(RuntimeError, match="streamed text ends with 'All of'"):
        workload.verify_stream(workloads.StreamSummary("All of", 12))
    with pytest.raises(ValueError, match="0 tool results, expected 1"):
        server.build_response(workload, workloads.format_call_id(0, 0).encode())


def test_regions_are_replaced_and_other_text_is_kept(import_module, tmp_path):
    report, path = import_module("report"), tmp_path / "page.md"
    path.write_text("Before <!-- bench:cost -->old<!-- /bench:cost --> after")
    report.write_regions(path, {"cost": r"new \1"})
    assert path.read_text() == "Before <!-- bench:cost -->\n\nnew \\1\n\n<!-- /bench:cost --> after"
    with pytest.raises(ValueError, match="no region between <!-- bench:ui -->"):
        report.write_regions(path, {"ui": "new"})


def test_page_has_a_region_for_every_section(import_module):
    page = import_module("report").PAGE_PATH.read_text()
    expected = {*import_module("sections").SECTIONS, "ratios", "references", "environment"}
    assert set(re.findall(r"<!-- bench:([\w-]+) -->", page)) == expected


def test_headline_summarizes_the_tables(import_module):
    report = import_module("report")
    regions = {
        "ratios": report.format_table(
            ["Metric", "Best peer / callstream"], [["CPU", "4.00x"], ["CPU", "1.52x"], ["peak memory", "1.10x"]]
        ),
        "cost": report.format_table(["Cheapest peer / callstream"], [["1.00x"], ["4.46x"]]),
        "rate-limits": "300 concurrent runs\n\n"
        + report.format_table(
            ["Limit", "Runner", "Failed runs", "Time"],
            [["A", "callstream", "0", "20 s"], ["A", "x", "200", ""], ["A", "y", "200", ""], ["B", "x", "9", ""]],
        ),
    }
    page = "".join(f"<!-- bench:{name} -->\n{text}\n<!-- /bench:{name} -->" for name, text in regions.items())
    headline = " ".join(report.build_headline(page).split())
    assert "on 2 workloads" in headline and "1.5 to 4.0 times" in headline and "1.0 to 4.5 times" in headline
    assert headline.endswith("of 300 concurrent runs at A, callstream: all, in 20 s; x, y: 100.")
