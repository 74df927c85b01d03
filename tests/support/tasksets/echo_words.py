"""A verifiers taskset, for that package's own Python. Each task asks for a word to be repeated."""

import itertools

import verifiers.v1 as vf

print("What a taskset prints is no part of the protocol.")


class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, a: int) -> str:
        """Adds one."""
        return f"word{a + 1}"


class WordData(vf.TaskData):
    word: str


class WordTaskConfig(vf.TaskConfig):
    has_tool: bool = False
    asks_default_judge: bool = False
    is_broken: bool = False


class WordTask(vf.Task[WordData, vf.State, WordTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.ToolsetConfig())] if config.has_tool else []

    @vf.reward(weight=2.0)
    async def repeats(self, trace: vf.Trace) -> float:
        if self.config.asks_default_judge:
            await vf.Judge().complete("Is this good?")
        return float(self.data.word in trace.last_reply) / (not self.config.is_broken)

    @vf.reward(weight=0.01)
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class WordsConfig(vf.TasksetConfig):
    size: int | None = 10
    task: WordTaskConfig = WordTaskConfig()


class Words(vf.Taskset[WordTask, WordsConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.size is None

    def load(self):
        for number in itertools.islice(itertools.count(), self.config.size):
            yield WordTask(WordData(prompt=f"Say word{number}", word=f"word{number}"), self.config.task)


__all__ = ["Words"]

if __name__ == "__main__":
    Adder.run()
