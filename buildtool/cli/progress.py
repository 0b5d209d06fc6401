"""Shows the running steps of a command: as one live line on a terminal, or as an occasional line in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from buildtool.events import ProgressCallback, StageForecast
from buildtool.privacy.redaction import redact

# Rich is slow to import.
if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

# Without --verbose, a step that is over sooner leaves no line behind.
_NOTICEABLE_SECONDS = 3
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 60
_SECONDS_BETWEEN_LOOKS = 1
# The pace of a step says little until it has run for this long.
_SECONDS_TO_KNOW_PACE = 5
# A step that has taken this share of its stage's forecast is taken for the main work of that stage.
_SHARE_OF_MAIN_STEP = 0.1
_BAR_WIDTH = 20


@dataclass(eq=False)
class RunningStep:
    """A step that has begun, with its progress in units of its own."""

    title: str
    forecast: StageForecast | None = None
    start_time: float = field(default_factory=lambda: time.monotonic())
    done: int = 0
    total: int = 0
    # How long the step had run when `done` last changed.
    seconds_for_done: float = 0
    is_announced: bool = False

    @property
    def elapsed_seconds(self) -> float:
        """The time since the step began."""
        return time.monotonic() - self.start_time

    def advance(self, done: int, total: int) -> None:
        """Record how far the step has come."""
        if done != self.done:
            self.seconds_for_done = self.elapsed_seconds
        self.done = done
        self.total = total

    def extrapolate_seconds_left(self) -> float | None:
        """Return how long the rest takes at the pace of what is done, or None if that pace doesn't tell.

        The time counts down during a long piece of work, such as a case that fills the context.
        """
        if not 0 < self.done < self.total or self.seconds_for_done < _SECONDS_TO_KNOW_PACE:
            return None
        seconds_left = self.seconds_for_done * self.total / self.done - self.elapsed_seconds
        return seconds_left if seconds_left > 0 else None


class ProgressDisplay:
    """Keeps the running steps, the outermost first. Subclasses show them with `print_line`."""

    def __init__(self, print_line: Callable[[str], None], *, verbose: bool) -> None:
        self._print_line = print_line
        self._verbose = verbose
        # Another thread draws the steps, so this is replaced and never changed.
        self._steps: tuple[RunningStep, ...] = ()

    @contextmanager
    def show_step(self, title: str, forecast: StageForecast | None = None) -> Iterator[ProgressCallback]:
        """Show a step while the block runs, and yield the function that reports its progress."""
        step = RunningStep(title, forecast)
        is_outermost = not self._steps
        self._steps += (step,)
        try:
            self._on_start(step)
            with self._keep_showing() if is_outermost else nullcontext():
                yield step.advance
        finally:
            self._steps = tuple(other for other in self._steps if other is not step)
        self._on_success(step, is_outermost=is_outermost)

    def making_room(self) -> AbstractContextManager[None]:
        """Return a context in which other text can be printed."""
        return nullcontext()

    def _keep_showing(self) -> AbstractContextManager[None]:
        """Return the context that shows the steps for as long as the outermost one runs."""
        raise NotImplementedError

    def _on_start(self, step: RunningStep) -> None:
        """React to the start of a step."""

    def _on_success(self, step: RunningStep, *, is_outermost: bool) -> None:
        """Say how long a step took, if that is worth a line."""
        if self._verbose and step.elapsed_seconds >= _NOTICEABLE_SECONDS:
            self._print_line(f"{step.title}: done in {format_duration(step.elapsed_seconds)}")


class LogDisplay(ProgressDisplay):
    """Prints the title of an outermost step once it has taken a while, and then a sign of life each minute."""

    _last_line_time = 0.0

    def _on_start(self, step: RunningStep) -> None:
        if self._verbose or step.forecast:
            self._announce(step)

    def _announce(self, step: RunningStep) -> None:
        step.is_announced = True
        self._last_line_time = time.monotonic()
        time_left = _describe_time_left((step,)) if step.forecast else None
        self._print_line(f"{step.title} ({time_left})" if time_left else step.title)

    @contextmanager
    def _keep_showing(self) -> Iterator[None]:
        has_ended = threading.Event()

        def report_until_end() -> None:
            while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                self.report_if_due()

        thread = threading.Thread(target=report_until_end, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def report_if_due(self) -> None:
        """Print the title of the outermost step, or a sign of life, if the time for that has come."""
        steps = self._steps
        if not steps:
            return
        if not steps[0].is_announced:
            if steps[0].elapsed_seconds >= _NOTICEABLE_SECONDS:
                self._announce(steps[0])
        elif time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self._last_line_time = time.monotonic()
            shown_step = _find_measured_step(steps) or steps[-1]
            label = "" if shown_step is steps[0] else f"{shown_step.title}: "
            self._print_line(f"  {label}{_describe_progress(steps)}")


class TerminalDisplay(ProgressDisplay):
    """Draws the running steps in place. A stage, or a step that took a while, leaves a line with its time."""

    def __init__(self, print_line: Callable[[str], None], *, verbose: bool) -> None:
        super().__init__(print_line, verbose=verbose)
        self._live: Live | None = None
        # Worker threads print notes too.
        self._screen_lock = threading.RLock()

    @contextmanager
    def _keep_showing(self) -> Iterator[None]:
        try:
            with self._screen_lock:
                self._start_drawing()
            yield
        finally:
            with self._screen_lock:
                self._stop_drawing()

    @contextmanager
    def making_room(self) -> Iterator[None]:
        with self._screen_lock:
            was_drawing = self._live is not None
            self._stop_drawing()
            yield
            if was_drawing:
                self._start_drawing()

    def _start_drawing(self) -> None:
        from rich import console, live

        # A display that is started again erases as many lines as it had, so each start takes a new one.
        self._live = live.Live(
            console=console.Console(file=sys.stderr),
            get_renderable=self._draw,
            transient=True,
            # Rich would send the result to standard error too, even if standard output is a file.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start(refresh=True)

    def _stop_drawing(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None

    def _on_success(self, step: RunningStep, *, is_outermost: bool) -> None:
        is_noticeable = is_outermost and step.elapsed_seconds >= _NOTICEABLE_SECONDS
        if self._verbose or step.forecast or is_noticeable:
            self._print_line(f"{step.title}: done in {format_duration(step.elapsed_seconds)}")

    def _draw(self) -> "RenderableType":
        """Return a line with the title of the outermost and the innermost step, and a line with the progress."""
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        steps = self._steps
        if not steps:
            return Text()
        titles = " > ".join(dict.fromkeys((steps[0].title, steps[-1].title)))
        measured = _find_measured_step(steps)
        bar = ProgressBar(total=None, width=_BAR_WIDTH)
        if measured:
            bar.update(measured.done, measured.total)
        progress_line = Table.grid(padding=(0, 1))
        progress_line.add_row(bar, Text(_describe_progress(steps), no_wrap=True))
        return Group(Text(redact(titles), no_wrap=True, overflow="ellipsis"), progress_line)


def format_duration(seconds: float) -> str:
    """Return a time as people say it, such as 40 s, 12 min or 1 h 5 min."""
    if round(seconds) < 100:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


def _find_measured_step(steps: tuple[RunningStep, ...]) -> RunningStep | None:
    """Return the outermost step that reports its progress."""
    return next((step for step in steps if step.total > 0), None)


def _describe_progress(steps: tuple[RunningStep, ...]) -> str:
    """Return the progress as a percentage, since steps count in different units, with the time spent and left."""
    measured = _find_measured_step(steps)
    clauses = [
        f"{100 * measured.done // measured.total}% done" if measured else None,
        f"{format_duration(steps[0].elapsed_seconds)} so far",
        _describe_time_left(steps),
    ]
    return ", ".join(filter(None, clauses))


def _describe_time_left(steps: tuple[RunningStep, ...]) -> str | None:
    """Return the time that is left of the outermost step and of any later stages, or None if nothing tells."""
    measured = _find_measured_step(steps)
    seconds_at_pace = measured.extrapolate_seconds_left() if measured else None
    forecast = steps[0].forecast
    if forecast is None:
        return None if seconds_at_pace is None else f"about {format_duration(seconds_at_pace)} left"

    seconds_left = forecast.seconds - steps[0].elapsed_seconds
    if measured and seconds_at_pace is not None:
        # A short step is only a small part of its stage, and doesn't tell how long the rest of that takes.
        is_main_step = measured.elapsed_seconds >= _SHARE_OF_MAIN_STEP * forecast.seconds
        seconds_left = seconds_at_pace if is_main_step else max(seconds_left, seconds_at_pace)
    if seconds_left < -_SECONDS_TO_KNOW_PACE:
        return "longer than estimated"
    seconds_left = max(0, seconds_left) + forecast.seconds_after
    return f"about {format_duration(seconds_left)} left in all" if seconds_left else None
