"""Measure callstream against a scripted model on loopback. docs/performance.md describes the method."""

import argparse
import os
import sys
import time

import report
from measure import create_worker_process
from runners import RUNNERS
from sections import SECTIONS, Options, measure_section


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="the sections to measure (default: all)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only rows whose title contains TEXT")
    parser.add_argument("--runners", nargs="+", metavar="NAME", help="only these columns of the comparison")
    parser.add_argument("--quick", action="store_true", help="one comparison instead of three, and fewer samples")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md, its chart and README.md")
    arguments = parser.parse_args()
    if arguments.write and (arguments.only or arguments.runners or arguments.quick):
        parser.error("--write requires complete sections, so it excludes --only, --runners and --quick.")
    if unknown_names := [name for name in arguments.runners or () if name not in RUNNERS]:
        parser.error(f"unknown runner {unknown_names[0]!r}. Choose from: {', '.join(RUNNERS)}.")
    return arguments


def isolate_environment() -> None:
    """Remove credentials and proxies, and disable telemetry and version checks, here and in every subprocess."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OTEL_", "LANGSMITH_", "LANGCHAIN_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(ANTHROPIC_OPEN_TELEMETRY="false", PYDANTIC_AI_NO_VERSION_CHECK="1", PYDANTIC_AI_NO_BANNER="1")


def main() -> None:
    arguments = parse_arguments()
    isolate_environment()
    options = Options(arguments.only, arguments.runners, arguments.quick, arguments.write)
    for name in arguments.sections or SECTIONS:
        start_time = time.perf_counter()
        with create_worker_process() as process:
            regions = process.submit(measure_section, name, options).result()
        print(*regions.values(), sep="\n\n", end="\n\n", flush=True)
        print(f"Section {name} took {time.perf_counter() - start_time:.0f} s.", file=sys.stderr)
        if arguments.write:
            report.write_regions(report.PAGE_PATH, regions | {"environment": report.describe_environment()})
    if arguments.write:
        report.write_regions(report.README_PATH, {"headline": report.build_headline(report.PAGE_PATH.read_text())})


if __name__ == "__main__":
    main()
