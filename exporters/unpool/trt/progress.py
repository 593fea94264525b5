"""A progress bar for TensorRT's builder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


@contextmanager
def progress_monitor(trt: Any) -> Iterator[Any]:
    """Yield an IProgressMonitor whose bar counts the outermost phase and names the innermost."""

    class Monitor(trt.IProgressMonitor):
        outermost: str | None = None
        interrupted = False

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.outermost = phase
                bar.reset(steps)
            bar.set_postfix_str(phase)

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                bar.update(phase == self.outermost)
            except KeyboardInterrupt:
                self.interrupted = True
            return not self.interrupted

        def phase_finish(self, phase: str) -> None:
            bar.set_postfix_str("")

    monitor = Monitor()
    with tqdm(desc="building", unit="step", leave=False, disable=None) as bar:
        yield monitor
    if monitor.interrupted:
        raise KeyboardInterrupt
