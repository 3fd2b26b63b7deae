"""Progress bars for a training run, which are drawn only on a terminal."""

import shutil
import sys
from typing import Any, Self

from nbtensor.io.table.ranks import Ranks
from nbtensor.models.dataset import Dataset
from nbtensor.models.fitting import Plan, Progress, Watcher
from nbtensor.models.settings import Settings


def epoch_title(progress: Progress, epoch: int) -> str:
    """How an epoch is named, counting from 1."""
    if progress.epochs is None:
        return f"search {epoch}"
    return f"epoch {epoch:>{len(str(progress.epochs))}}/{progress.epochs}"


class Bars(Watcher):
    """Shows one bar at a time on standard error, and erases it at the end."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._is_drawn = ranks, ranks.index == 0 and sys.stderr.isatty()
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.erase()

    def erase(self) -> None:
        """Clear the line for other output."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _draw(self, title: str, done: int, total: int | None = None, remark: str = "") -> None:
        if self._bar is None or self._bar.desc != title:
            from tqdm import tqdm  # slow to import

            self.erase()
            columns, lines = shutil.get_terminal_size()  # tqdm alone draws nothing on a terminal that gives no size
            sizes = {"ncols": columns - 1, "nrows": lines}
            self._bar = tqdm(desc=title, total=total, initial=done, leave=False, unit=" rows", unit_scale=True, **sizes)
        self._bar.set_postfix_str(remark, refresh=False)
        self._bar.update(done - self._bar.n)

    def read(self, name: str, rows: int) -> None:
        if self._is_drawn:
            self._draw(f"reading {name}", rows * self._ranks.count)

    def planned(self, data: Dataset, settings: Settings, plan: Plan) -> None:
        self.erase()

    def stepped(self, progress: Progress, rows: int) -> None:
        if self._is_drawn:
            done, loss = min(rows, progress.rows * self._ranks.count), progress.summed_loss / progress.rows
            self._draw(epoch_title(progress, progress.epoch + 1), done, rows, f"training loss {loss:.4f}")

    def ended_epoch(self, progress: Progress) -> None:
        self.erase()
