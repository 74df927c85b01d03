"""The `vllm serve` command that parses a model's replies as agl-ray does, for its model card."""

from agl_ray.model.chat.codec import ChatCodec

# vLLM's names for our formats.
_TOOL_PARSERS = {
    "Hermes JSON": "hermes",
    "Qwen XML": "qwen3_coder",
    "GLM XML": "glm47",
    "DeepSeek V3": "deepseek_v3",
    "DeepSeek V3.1": "deepseek_v31",
    "Mistral": "mistral",
    "Harmony": "openai",
    "Gemma": "gemma4",
    "Llama JSON": "llama3_json",
}
_REASONING_PARSERS = {
    "`<think>`": "qwen3",
    "`[THINK]`": "mistral",
    "channels": "openai_gptoss",
    "thought channel": "gemma4",
}


def serving_section(codec: ChatCodec, in_fp32: bool, lora_rank: int) -> list[str]:
    """Lines of Markdown. `lora_rank` is that of an adapter, or 0 for a whole model."""
    template = codec.template
    tools, reasoning = (
        _TOOL_PARSERS.get(template.traits.calls.parser.name),
        _REASONING_PARSERS.get(template.markup.name),
    )
    content = "openai" if codec.images else "string"  # as a string, an image would move to its message's start
    options = ["--host 127.0.0.1", f"--max-model-len {codec.max_context}", f"--chat-template-content-format {content}"]
    options += ["--dtype float32"] if in_fp32 else []  # or vLLM would round the weights
    options += [f"--enable-auto-tool-choice --tool-call-parser {tools}"] if tools else []
    options += [f"--reasoning-parser {reasoning}"] if reasoning else []
    unread = [
        what for what, lacks in (("tool calls", not tools), ("reasoning", template.thinks and not reasoning)) if lacks
    ]
    if lora_rank:
        options += [
            f"--enable-lora --lora-modules policy=. --max-lora-rank {max(8, 2 ** (lora_rank - 1).bit_length())}"
        ]
        options += ["--chat-template chat_template.jinja --generation-config ."]
        how = ["In this folder, with the starting model in `BASE`, vLLM serves the adapter under the name `policy`:"]
    else:
        options += ["--served-model-name policy"]
        how = ["`agl host .` in this folder serves the model as it was trained. So does vLLM, under the name `policy`:"]
    command = " ".join(["vllm serve", '"$BASE"' if lora_rank else ".", *options])
    lacking = (
        [f"\nvLLM has no parser for this model's {' or '.join(unread)}, and returns them as text."] if unread else []
    )
    return [*how, f"\n```sh\n{command}\n```", *lacking]
