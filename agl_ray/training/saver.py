"""Writes, keeps and uploads checkpoints beside the training loop, one at a time."""

import asyncio
from contextlib import suppress
from typing import Any

from agl_ray.runs.remote_checkpoints import RemoteCheckpoints
from agl_ray.training.context import RunContext
from agl_ray.training.sources import BatchSource
from agl_ray.types import RunError
from agl_ray.types.training import DataPosition


class Saver:
    """The loop waits for a checkpoint only to begin the next, and at its own end."""

    def __init__(self, context: RunContext, source: BatchSource) -> None:
        self._context, self._run, self._source = context, context.run, source
        self._is_begun = False
        self._finishing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> "Saver":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is None:
            await self.wait()
        elif issubclass(kind, Exception):
            with suppress(Exception):  # the error that ended the run is the one to show
                await self.wait()
        elif self._finishing:
            self._finishing.cancel()

    async def begin(self) -> None:
        """Has the learner start to write its present state."""
        await self.wait()
        folder = self._run.checkpoints.staging()
        for name, text in self._source.checkpoint_files().items():
            (folder / name).write_text(text)
        await self._context.backend.save(folder)
        self._is_begun = True

    async def end_step(self, step: int, keep: bool) -> None:
        """A checkpoint that this step began counts once it is written, if it is to be kept or is the best so far."""
        if self._finishing and self._finishing.done():
            await self.wait()
        if self._is_begun:
            run, self._is_begun = self._run, False
            keep = keep or run.read_history().best_step(run.steps, [*run.checkpoints.by_step(), step]) == step
            position = await self._context.store.get_data_position(run.id, step) if keep else None
            self._finishing = asyncio.create_task(self._finish(step, position))

    async def wait(self) -> None:
        """Raises the error of a checkpoint that failed."""
        finishing, self._finishing = self._finishing, None
        if finishing:
            await finishing

    async def _finish(self, step: int, position: DataPosition | None) -> None:
        run, keep = self._run, self._context.config.train.keep_checkpoints
        await self._context.backend.saved()
        if position is None:
            return await asyncio.to_thread(run.checkpoints.drop_staging)
        run_files = run.files_to_resume() if run.checkpoints.is_elsewhere else []
        await asyncio.to_thread(run.checkpoints.promote, step, position, run_files)
        await asyncio.to_thread(run.prune, keep)
        if url := self._context.config.run.checkpoint_url:
            await self._upload(url, step, keep)

    async def _upload(self, url: str, step: int, keep: int) -> None:
        try:
            await asyncio.to_thread(lambda: RemoteCheckpoints(url, self._run).upload(keep))
        except (RunError, ValueError) as error:
            if step == self._run.last_step(self._context.config.train):
                raise RunError(f"{error} The run is done, and the same command tries the copy again.") from None
            news = f"{error} The run goes on, and tries again with the next checkpoint."
            self._context.console.warn_once(f"upload {step}", news)
