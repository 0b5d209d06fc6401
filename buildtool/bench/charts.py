"""The charts of the HTML page: their axes, and the positions of their marks in percent of the plot.

The template bench.html.j2 calls this module's public functions, and reads the charts' fields, by their names.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from buildtool.bench import tables
from buildtool.bench.bench_report import ALL_PROMPTS, FRESH, ArmComparison, BenchGroup, BenchRow, Spread

_MAX_AXIS_STEPS = 5


@dataclass(frozen=True)
class ChartAxis:
    """An axis with its title, and the position and the text of each tick."""

    title: str
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class ChartMark:
    """A bar or a dot at `middle`, with a line from `low` to `high`."""

    label: str
    value: str
    style: str  # its CSS class
    low: float
    middle: float
    high: float


@dataclass(frozen=True)
class BarChart:
    """Marks that lie one below the other, along one horizontal axis."""

    caption: str
    axis: ChartAxis
    marks: list[ChartMark]


@dataclass(frozen=True)
class LineChart:
    """A line of marks for each arm."""

    caption: str
    x: ChartAxis
    y: ChartAxis
    series: dict[str, list[tuple[float, ChartMark]]]  # by arm, each mark with its position along x


def rates(group: BenchGroup, axis_title: str) -> list[BarChart]:
    """Return a chart of the arms' generation speeds for each prompt, state and depth."""
    bars_by_caption: dict[str, dict[str, Spread]] = {}
    for row in group.rows:
        caption = f"{row.prompt}, {row.state}{_depth_suffix(row.depth)}"
        bars_by_caption.setdefault(caption, {})[row.arm] = row.rate
    return _make_bar_charts(group, axis_title, bars_by_caption)


def prefill(group: BenchGroup) -> list[BarChart]:
    """Return a chart of the arms' fresh prefill speeds for each prompt and depth."""
    bars_by_caption: dict[str, dict[str, Spread]] = {}
    for row in group.rows:
        if row.state == FRESH and row.prefill_tps:
            caption = f"{row.prompt}{_depth_suffix(row.depth)}"
            bars_by_caption.setdefault(caption, {})[row.arm] = row.prefill_tps
    return _make_bar_charts(group, "prefill tokens a second", bars_by_caption)


def ranking(group: BenchGroup) -> list[BarChart]:
    """Return a chart of a sweep's arms for each depth, with the fastest arm first."""
    bars_by_caption: dict[str, dict[str, Spread]] = {}
    for rank in group.ranking:
        rows = [row for row in group.rows if row.arm == rank.arm and rank.depth in (None, row.depth)]
        fresh_rates = [row.rate for row in rows if row.state == FRESH]
        low = statistics.geometric_mean(rate.min for rate in fresh_rates)
        high = statistics.geometric_mean(rate.max for rate in fresh_rates)
        caption = f"All prompts, fresh{_depth_suffix(rank.depth)}"
        bars_by_caption.setdefault(caption, {})[rank.arm] = Spread(median=rank.rate, min=low, max=high)
    return _make_bar_charts(group, "tokens a second", bars_by_caption)


def depths(group: BenchGroup) -> list[LineChart]:
    """Return the charts of fresh speed by depth: of decode for each prompt, and of prefill for the first prompt."""
    prompts = list(dict.fromkeys(row.prompt for row in group.rows))
    charts = [_make_depth_chart(group, "decode", prompt, lambda row: row.decode_tps) for prompt in prompts]
    charts.append(_make_depth_chart(group, "prefill", prompts[0], lambda row: row.prefill_tps))
    return [chart for chart in charts if chart]


def widths(group: BenchGroup) -> LineChart:
    """Return the chart of the arms' speeds by batch width."""
    series: dict[str, dict[int, Spread]] = {}
    for result in group.widths:
        series.setdefault(result.arm, {})[result.width] = result.tps
    caption = "The target alone, in an empty context"
    return _make_line_chart(caption, "tokens in a batch", "tokens a second", series)


def changes(group: BenchGroup) -> BarChart:
    """Return the chart of the interval of each comparison over all prompts. Its axis has 0% in the middle."""
    comparisons = [comparison for comparison in group.comparisons if comparison.prompt == ALL_PROMPTS]
    if not comparisons:
        # A single prompt has no comparison over all prompts.
        comparisons = list(group.comparisons)

    largest_change = 0.01
    for comparison in comparisons:
        largest_change = max(largest_change, *map(abs, _low_middle_high(comparison)))
    _, axis_end = _make_axis("", largest_change)

    marks = []
    for comparison in comparisons:
        label = f"{comparison.arm} against {comparison.against}, {comparison.state}"
        label += _depth_suffix(comparison.depth)
        value = f"{comparison.delta:+.1%} {comparison.verdict}"
        positions = [round(50 + 50 * change / axis_end, 2) for change in _low_middle_high(comparison)]
        marks.append(ChartMark(label, value, comparison.verdict, *positions))

    ticks = []
    for step in range(-2, 3):
        tick_text = f"{50 * step * axis_end:+.4g}%" if step else "0"
        ticks.append((50 + 25.0 * step, tick_text))
    return BarChart("", ChartAxis("change in tokens a second", ticks), marks)


def _low_middle_high(comparison: ArmComparison) -> tuple[float, float, float]:
    """Return a change between the ends of its interval. Without an interval, all three are the change."""
    return comparison.low or comparison.delta, comparison.delta, comparison.high or comparison.delta


def _make_axis(title: str, highest: float) -> tuple[ChartAxis, float]:
    """Return an axis that goes from zero to at least `highest` in round steps, and the value at its end."""
    if not highest:
        highest = 1
    power_of_ten = 10 ** math.floor(math.log10(highest / _MAX_AXIS_STEPS))
    round_steps = [power_of_ten * factor for factor in (1, 2, 5, 10, 20)]
    step = next(step for step in round_steps if step * _MAX_AXIS_STEPS >= highest)
    step_count = math.ceil(highest / step)
    ticks = [(100 * index / step_count, f"{index * step:,.10g}") for index in range(step_count + 1)]
    return ChartAxis(title, ticks), step * step_count


def _make_mark(label: str, spread: Spread, axis_end: float, style: str = "") -> ChartMark:
    positions = [round(100 * value / axis_end, 2) for value in (spread.min, spread.median, spread.max)]
    return ChartMark(label, tables.format_number(spread.median), style, *positions)


def _make_bar_charts(
    group: BenchGroup, axis_title: str, bars_by_caption: Mapping[str, Mapping[str, Spread]]
) -> list[BarChart]:
    """Return a chart for each caption, with a bar for each arm, all on one scale."""
    if not bars_by_caption:
        return []
    spreads: list[Spread] = []
    for bars in bars_by_caption.values():
        spreads += bars.values()
    axis, axis_end = _make_axis(axis_title, max(spread.max for spread in spreads))
    styles = {pair.against: "control" for pair in group.pairs if pair.kind in ("reference", "no-draft")}
    charts = []
    for caption, bars in bars_by_caption.items():
        marks = [_make_mark(arm, spread, axis_end, styles.get(arm, "")) for arm, spread in bars.items()]
        charts.append(BarChart(caption, axis, marks))
    return charts


def _make_depth_chart(
    group: BenchGroup, phase: str, prompt: str, get_speed: Callable[[BenchRow], Spread | None]
) -> LineChart | None:
    """Return the chart of one prompt's fresh speed by depth, or None if no row has that speed."""
    series: dict[str, dict[int, Spread]] = {}
    for row in group.rows:
        speed = get_speed(row)
        if row.prompt == prompt and row.state == FRESH and row.depth and speed:
            series.setdefault(row.arm, {})[row.depth] = speed
    if not series:
        return None
    return _make_line_chart(
        f"{phase.title()}, {prompt}", "depth in tokens", f"{phase} tokens a second", series
    )


def _make_line_chart(
    caption: str, x_title: str, y_title: str, series: Mapping[str, Mapping[int, Spread]]
) -> LineChart:
    """Return a chart with a line for each arm. The values along x are evenly spaced."""
    x_values: set[int] = set()
    spreads: list[Spread] = []
    for points in series.values():
        x_values.update(points)
        spreads += points.values()
    positions = {x: round(100 * (index + 0.5) / len(x_values), 2) for index, x in enumerate(sorted(x_values))}
    x_axis = ChartAxis(x_title, [(position, f"{x:,}") for x, position in positions.items()])
    y_axis, y_end = _make_axis(y_title, max(spread.max for spread in spreads))
    marks_by_arm = {}
    for arm, points in series.items():
        marks_by_arm[arm] = [(positions[x], _make_mark(arm, points[x], y_end)) for x in sorted(points)]
    return LineChart(caption, x_axis, y_axis, marks_by_arm)


def _depth_suffix(depth: int | None) -> str:
    return f", depth {depth:,}" if depth else ""
