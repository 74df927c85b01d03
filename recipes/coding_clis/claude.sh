#!/usr/bin/env bash
# Runs Claude Code on one instruction. It reads ANTHROPIC_BASE_URL, ANTHROPIC_API_KEY and ANTHROPIC_MODEL by itself.
set -euo pipefail
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
exec "$(dirname "${BASH_SOURCE[0]}")/node_modules/.bin/claude" --print --allowedTools Bash,Edit,Read,Write <<<"$1"
