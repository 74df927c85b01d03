# For a first try on a CPU. This model is too small to solve the tasks: see README.md.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
models: {side: untrained}  # OpenCode's titles and other side calls
algorithm: {group_size: 2}
train: {steps: 1, batch_size: 3, lr: 1.0e-5}
sampler: {max_tokens: 128}
run: {dir: runs/opencode}
