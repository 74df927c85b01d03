# A 135M model learns a puzzle of reasoning-gym, on a CPU. Run `scripts/setup reasoning-gym` first.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train:
    puzzles:
      seeds: 2000
      agent: agl_ray.contrib:ReasoningGymAgent
      agent_config:
        name: word_sorting
        options: {min_words: 2, max_words: 2}
        system_prompt: Reply with the answer alone.
  val: {puzzles: {seeds: 64}}
algorithm: {name: grpo, group_size: 8}
train: {steps: 12, batch_size: 8, lr: 1.0e-4, val_every: 3, save_every: 0}
sampler: {max_tokens: 8}
rollout: {workers: 1, concurrency: 64}
run: {dir: runs/puzzles}
