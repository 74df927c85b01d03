# A 256M model learns to click a target on screenshots, on a CPU. Run `scripts/setup images` first.
agent: ../recipes/screen/agent.py:click
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
images: {processor: {do_image_splitting: false}}  # one tile of 64 tokens, and not 17
data: {train: {screens: {seeds: 1000}}, val: {screens: {seeds: 32}}}
algorithm: {name: grpo, group_size: 8}
train: {steps: 16, batch_size: 6, lr: 4.0e-5, val_every: 8, save_every: 0}
sampler: {max_tokens: 3}
rollout: {workers: 1, concurrency: 48}
run: {dir: runs/screen}
