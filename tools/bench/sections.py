"""The benchmark's sections. Each returns Markdown by the name of its region in docs/performance.md."""

from collections.abc import Callable
from dataclasses import dataclass

from report import PAGE_PATH

# Each section runs in its own process, which imports only the modules that the section uses.
lazy import compare
lazy import cost
lazy import features
lazy import import_time
lazy import rate_limits
lazy import runners
lazy import scaling
lazy import truncation
lazy import ui_clients


@dataclass(frozen=True)
class Options:
    row_filter: str
    runner_names: list[str] | None
    is_quick: bool
    writes_chart: bool


def measure_comparison(options: Options) -> dict[str, str]:
    runner_names = options.runner_names or list(runners.RUNNERS)
    rows = [row for row in compare.ROWS if options.row_filter in row.title]
    figures = compare.measure_figures(rows, runner_names, is_quick=options.is_quick)
    if options.writes_chart:
        compare.draw_chart(figures, PAGE_PATH.with_suffix(".png"))
    return compare.format_regions(figures, runner_names)


SECTIONS: dict[str, Callable[[Options], dict[str, str]]] = {
    "comparison": measure_comparison,
    "cost": lambda _: {"cost": cost.build_cost_table()},
    "rate-limits": lambda _: {"rate-limits": rate_limits.build_rate_limit_table()},
    "limiter": lambda _: {"limiter": rate_limits.build_limiter_cpu_table()},
    "features": lambda o: {"features": features.build_feature_table(o.row_filter, is_quick=o.is_quick)},
    "conversations": lambda o: {"conversations": features.build_conversation_table(is_quick=o.is_quick)},
    "journals": lambda o: {"journals": features.build_journal_table(is_quick=o.is_quick)},
    "ui": lambda _: {"ui": ui_clients.build_ui_table()},
    "scaling": lambda o: {"scaling": scaling.build_scaling_table(o.row_filter, is_quick=o.is_quick)},
    "import": lambda o: {"import": import_time.build_import_table(is_quick=o.is_quick)},
    "truncation": lambda _: {"truncation": truncation.build_truncation_table()},
}


def measure_section(name: str, options: Options) -> dict[str, str]:
    return SECTIONS[name](options)
