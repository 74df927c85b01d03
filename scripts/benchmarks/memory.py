"""Peak memory of a run that trains a 360M model with LoRA on episodes of 8,000 tokens. `ratio` is 12 GiB over it."""

from figures import precision, report
from scaling import measure

SETTINGS = "model.name=HuggingFaceTB/SmolLM2-360M-Instruct", "model.lora_rank=16", "algorithm.group_size=2"

if __name__ == "__main__":
    figures = measure({"groups": 1, "turns": 4, "briefing": 7800}, *SETTINGS, "rollout.timeout_s=3600")
    report(12 / figures["peak_gib"], precision=precision(), **figures)
