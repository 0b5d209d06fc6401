"""The charts of the HTML page: their axes, and the positions of their marks in percent of the plot.

The template bench.html.j2 calls this module's public functions, and reads the charts' fields, by their names.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from buildtool.bench import tables
from buildtool.bench.bench_report import ALL_PROMPTS, FRESH, BenchGroup, BenchRow, KernelComparison, Spread

_MAX_AXIS_STEPS = 5
_MOST_CHARTED_KERNELS = 12
_CONTROL_KINDS = ("reference", "no-draft", "profile")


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
    style: str  # its CSS class, or the arm whose colour it has
    low: float
    middle: float
    high: float


@dataclass(frozen=True)
class _ChartedChange:
    """A change with its interval, if it has one, before it is placed on an axis."""

    label: str
    value: str
    verdict: str
    middle: float
    low: float | None
    high: float | None

    @property
    def points(self) -> tuple[float, float, float]:
        """The change between the ends of its interval. Without an interval, all three are the change."""
        if self.low is None or self.high is None:
            return self.middle, self.middle, self.middle
        return self.low, self.middle, self.high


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

    charted = []
    for comparison in comparisons:
        label = f"{comparison.arm} against {comparison.against}, {comparison.state}"
        label += _depth_suffix(comparison.depth)
        value = f"{comparison.delta:+.1%} {comparison.verdict}"
        charted.append(
            _ChartedChange(
                label, value, comparison.verdict, comparison.delta, comparison.low, comparison.high
            )
        )
    return _make_interval_chart("", "change in tokens a second", "%", charted)


def acceptance(group: BenchGroup) -> list[BarChart]:
    """Return, for each depth, a chart of the rate of acceptance and one of the mean accepted length.

    The bars of one prompt lie together, and each bar's style is its arm's name.
    """
    prompts = list(dict.fromkeys(row.prompt for row in group.rows))
    if len(prompts) > 1:
        prompts.append(ALL_PROMPTS)
    charts = []
    for depth in dict.fromkeys(row.depth for row in group.acceptance):
        rows = [row for row in group.acceptance if row.depth == depth and row.prompt in prompts]
        rows.sort(key=lambda row: prompts.index(row.prompt))
        rate_bars = [(row.prompt, row.arm, 100 * row.rate, f"{row.rate:.1%}") for row in rows]
        caption = f"Rate{_depth_suffix(depth)}"
        charts.append(_make_grouped_chart(caption, "% of drafted tokens accepted", rate_bars))
        length_bars = [
            (row.prompt, row.arm, row.mean_length, f"{row.mean_length:.2f}")
            for row in rows
            if row.mean_length
        ]
        if length_bars:
            caption = f"Mean accepted length{_depth_suffix(depth)}"
            charts.append(_make_grouped_chart(caption, "tokens for each verified draft", length_bars))
    return charts


def acceptance_differences(group: BenchGroup) -> list[BarChart]:
    """Return, for each pair of arms and each depth, a chart of the difference in acceptance for each prompt."""
    changes_by_caption: dict[str, list[_ChartedChange]] = {}
    for comparison in tables.list_acceptance_differences(group):
        rate = comparison.rate
        value = f"{100 * rate.mean:+.1f}" + ("" if rate.low is None else f" {rate.verdict}")
        caption = f"{comparison.arm} against {comparison.against}{_depth_suffix(comparison.depth)}"
        changes_by_caption.setdefault(caption, []).append(
            _ChartedChange(comparison.prompt, value, rate.verdict, rate.mean, rate.low, rate.high)
        )
    return [
        _make_interval_chart(caption, "difference in the rate, in points", "", charted)
        for caption, charted in changes_by_caption.items()
    ]


def kernels(comparison: KernelComparison) -> BarChart:
    """Return the chart of the kernels whose time changed most, with a bar for each arm, styled by its name."""
    bars = []
    for kernel in comparison.kernels[:_MOST_CHARTED_KERNELS]:
        for arm, use in ((comparison.against, kernel.before), (comparison.arm, kernel.after)):
            bars.append((kernel.name, arm, use.ms, f"{use.ms:,.3f}"))
    return _make_grouped_chart("", "ms in the request", bars)


def _make_grouped_chart(
    caption: str, axis_title: str, bars: Sequence[tuple[str, str, float, str]]
) -> BarChart:
    """Return a chart of bars that each have a label, an arm, a length and a text. A label is shown once in a row."""
    axis, axis_end = _make_axis(axis_title, max((length for _, _, length, _ in bars), default=0))
    marks = []
    previous_label = None
    for label, arm, length, text in bars:
        position = round(100 * length / axis_end, 2)
        marks.append(
            ChartMark("" if label == previous_label else label, text, arm, position, position, position)
        )
        previous_label = label
    return BarChart(caption, axis, marks)


def _make_interval_chart(
    caption: str, axis_title: str, unit: str, charted: Sequence[_ChartedChange]
) -> BarChart:
    """Return a chart of changes, which are shown in hundredths, with zero in the middle of its axis."""
    largest_change = max(abs(point) for change in charted for point in change.points)
    _, axis_end = _make_axis("", max(0.01, largest_change))
    marks = []
    for change in charted:
        positions = [round(50 + 50 * point / axis_end, 2) for point in change.points]
        marks.append(ChartMark(change.label, change.value, change.verdict, *positions))
    ticks = []
    for step in range(-2, 3):
        tick_text = f"{50 * step * axis_end:+.4g}{unit}" if step else "0"
        ticks.append((50 + 25.0 * step, tick_text))
    return BarChart(caption, ChartAxis(axis_title, ticks), marks)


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
    styles = {pair.against: "control" for pair in group.pairs if pair.kind in _CONTROL_KINDS}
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
