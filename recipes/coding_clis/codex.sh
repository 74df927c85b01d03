#!/usr/bin/env bash
# Runs Codex on one instruction. Its web search is off, since that is a tool which OpenAI's servers run.
set -euo pipefail
exec "$(dirname "${BASH_SOURCE[0]}")/node_modules/.bin/codex" exec --skip-git-repo-check --sandbox workspace-write \
    --model "$OPENAI_MODEL" --config model_provider=agl --config web_search=disabled \
    --config "model_providers.agl={name=\"agl\", base_url=\"$OPENAI_BASE_URL\", env_key=\"OPENAI_API_KEY\"}" <<<"$1"
