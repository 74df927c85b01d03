# What the endpoint does with each field of the SDKs' request types. tests/support/sdk_types.py explains the names.
#
#   honoured  shapes the prompt, the sampling or the reply. What is inside it is listed too
#   accepted  is book-keeping, or repeats what another field says
#   noticed   is not applied, or not in full, and the run counts a notice
#   refused   gets an error. The model here reads only text: test_images.py has one that takes images
#
# A * stands for any text.
# `values` replace made-up values that make no sense. A name that ends in ! is needed even if the SDK does not say so.

chat/completions:
  values:
    .messages!: [{role: user, content: Hi}]
    tool_choice: auto
    modalities: [audio]
    logit_bias: {"5": 1}
    json_schema.schema!: {type: object}
    allowed_tools.tools: [{type: function, function: {name: word}}]
    file.file_data!: data:text/plain;base64,SGk=
  honoured: >
    messages model function_call functions logprobs max_completion_tokens max_tokens n parallel_tool_calls
    response_format stop stream stream_options tool_choice tools top_logprobs reasoning_effort messages[developer]
    messages[system] messages[user] messages[assistant] messages[tool] messages[function] developer.content
    developer.name system.content system.name user.content user.name assistant.content assistant.function_call
    assistant.refusal assistant.tool_calls tool.content tool.tool_call_id content[text] content[file]
    content[refusal] text.text refusal.refusal file.file file.file_data file.filename function_call.arguments
    function_call.name tool_calls[function] tool_calls[custom] function.id function.function function.content
    function.name function.arguments function.description function.parameters function.strict custom.id custom.custom
    custom.input custom.name custom.description custom.format functions.name functions.description functions.parameters
    response_format[text] response_format[json_schema] response_format[json_object] json_schema.json_schema
    json_schema.description json_schema.schema stream_options.include_usage tool_choice[allowed_tools]
    tool_choice[function] tool_choice[custom] allowed_tools.allowed_tools allowed_tools.mode allowed_tools.tools
    tools[function] tools[custom] format[text]
  accepted: >
    metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier service_tier store user
    text.prompt_cache_breakpoint file.prompt_cache_breakpoint file.file_id json_schema.name json_schema.strict
    stream_options.include_obfuscation
  noticed: >
    frequency_penalty logit_bias prediction presence_penalty seed temperature top_p verbosity format[grammar]
    assistant.name
  refused: >
    audio modalities moderation web_search_options assistant.audio content[image_url] content[input_audio]

completions:
  values:
    logit_bias: {"5": 1}
  honoured: >
    model prompt echo logprobs max_tokens n stop stream stream_options stream_options.include_usage
  accepted: >
    user stream_options.include_obfuscation
  noticed: >
    frequency_penalty logit_bias presence_penalty seed temperature top_p
  refused: >
    best_of suffix

responses:
  values:
    .input!: Hi
    previous_response_id: null
    tool_choice: auto
    include: [message.output_text.logprobs]
    context_management: [{type: compaction}]
    image: {context_compression: enabled}
    reasoning.mode: pro
    reasoning.experimental: {persistent: {deadline: 24h}}
    configuration_update.tools: {remove: [{type: function, name: word}]}
    allowed_tools.tools: [{type: function, name: word}]
    input_file.file_data!: data:text/plain;base64,SGk=
    tool_search.execution!: client
    shell.environment: {type: local}
    prompt_cache_options.prewarm: true
    additional_tools.tools: []
    tool_search_output.tools: []
  honoured: >
    include input instructions max_output_tokens model parallel_tool_calls previous_response_id prompt_cache_options
    reasoning stream text tool_choice tools top_logprobs input[message] input[function_call] input[function_call_output]
    input[custom_tool_call] input[custom_tool_call_output] input[reasoning] input[additional_tools]
    input[configuration_update] input[current_time_reminder] input[tool_search_call] input[tool_search_output]
    input[local_shell_call] input[local_shell_call_output] input[shell_call] input[shell_call_output]
    input[apply_patch_call] input[apply_patch_call_output] message.content message.role content[input_text]
    content[input_file] content[output_text] content[refusal] content[reasoning_text] output[input_text]
    output[input_file] summary[summary_text] input_text.text output_text.text refusal.refusal reasoning_text.text
    summary_text.text input_file.file_data input_file.filename function_call.arguments function_call.call_id
    function_call.name function_call.namespace function_call_output.output function_call_output.call_id
    custom_tool_call.call_id custom_tool_call.input custom_tool_call.name custom_tool_call.namespace
    custom_tool_call_output.call_id custom_tool_call_output.output reasoning.summary reasoning.content reasoning.effort
    reasoning.context additional_tools.tools configuration_update.reasoning configuration_update.text
    current_time_reminder.current_time tool_search_call.arguments tool_search_call.call_id tool_search_output.tools
    tool_search_output.call_id local_shell_call.action local_shell_call.call_id action[exec] exec.command exec.env
    exec.timeout_ms exec.user exec.working_directory local_shell_call_output.id local_shell_call_output.output
    shell_call.action shell_call.call_id action.commands action.max_output_length action.timeout_ms
    shell_call_output.call_id shell_call_output.output output.outcome output.stderr output.stdout outcome[timeout]
    outcome[exit] exit.exit_code apply_patch_call.call_id apply_patch_call.operation operation[create_file]
    operation[delete_file] operation[update_file] create_file.diff create_file.path update_file.diff update_file.path
    delete_file.path apply_patch_call_output.call_id apply_patch_call_output.status apply_patch_call_output.output
    tools[function] tools[custom] tools[namespace] tools[local_shell] tools[shell] tools[apply_patch] tools[tool_search]
    function.name function.parameters function.strict function.allowed_callers function.description
    function.output_schema custom.name custom.allowed_callers custom.description custom.format namespace.description
    namespace.name namespace.tools shell.allowed_callers shell.environment environment[local] local.skills
    skills.description skills.name skills.path apply_patch.allowed_callers tool_search.description tool_search.execution
    tool_search.parameters text.format format[text] format[json_schema] format[json_object] json_schema.schema
    json_schema.description tool_choice[allowed_tools] tool_choice[function] tool_choice[custom]
    tool_choice[apply_patch] tool_choice[shell] allowed_tools.mode allowed_tools.tools
  accepted: >
    access_programs metadata prompt_cache_key prompt_cache_retention safety_identifier service_tier storage_routing
    store stream_options user prompt_cache_options.comparison_response_id prompt_cache_options.mode
    prompt_cache_options.ttl message.id message.phase message.status input_text.prompt_cache_breakpoint
    input_file.detail input_file.file_id input_file.file_url input_file.prompt_cache_breakpoint output_text.annotations
    output_text.logprobs function_call.async function_call.id function_call.caller function_call.status
    function_call_output.id function_call_output.caller function_call_output.name function_call_output.namespace
    function_call_output.status custom_tool_call.async custom_tool_call.id custom_tool_call.caller
    custom_tool_call_output.id custom_tool_call_output.caller custom_tool_call_output.status reasoning.id
    reasoning.encrypted_content reasoning.status reasoning.generate_summary additional_tools.id additional_tools.role
    configuration_update.id current_time_reminder.id tool_search_call.id tool_search_call.execution
    tool_search_call.status tool_search_output.id tool_search_output.execution tool_search_output.status
    local_shell_call.id local_shell_call.status local_shell_call_output.status shell_call.id shell_call.caller
    shell_call.environment shell_call.status shell_call_output.id shell_call_output.caller
    shell_call_output.max_output_length shell_call_output.status apply_patch_call.id apply_patch_call.caller
    apply_patch_call.status apply_patch_call_output.id apply_patch_call_output.caller json_schema.name
    json_schema.strict
  noticed: >
    context_management image max_tool_calls temperature top_p truncation text.verbosity reasoning.mode format[grammar]
    function.async function.defer_loading custom.async custom.defer_loading
  refused: >
    background background_options conversation moderation prompt prompt_cache_options.prewarm reasoning.experimental
    configuration_update.tools content[input_image] content[input_audio] content[input_video_reference]
    output[input_image] output[input_audio] environment[container_auto] environment[container_reference]
    input[file_search_call] input[computer_call] input[computer_call_output] input[web_search_call]
    input[reasoning_deadline] input[clock_call] input[clock_call_output] input[compaction] input[compaction_trigger]
    input[image_generation_call] input[code_interpreter_call] input[mcp_list_tools] input[mcp_approval_request]
    input[mcp_approval_response] input[mcp_call] input[item_reference] input[program] input[program_output]
    input[video_metadata_call] input[video_read_call] input[video_metadata_call_output] input[video_read_call_output]
    tools[file_search] tools[computer] tools[computer_use_preview] tools[web_search] tools[web_search_2025_08_26]
    tools[web_search_preview] tools[web_search_preview_2025_03_11] tools[mcp] tools[code_interpreter] tools[clock]
    tools[programmatic_tool_calling] tools[image_generation] tools[video_read] tool_choice[file_search]
    tool_choice[web_search_preview] tool_choice[computer] tool_choice[computer_use_preview] tool_choice[computer_use]
    tool_choice[web_search_preview_2025_03_11] tool_choice[image_generation] tool_choice[code_interpreter]
    tool_choice[mcp] tool_choice[programmatic_tool_calling]

messages:
  values:
    .messages!: [{role: user, content: Hi}]
    system.content!: word
    thinking: {type: adaptive}
    context_management: {edits: [{type: clear_thinking_20251015}]}
    document.source: {type: text, media_type: text/plain, data: word}
    document.citations: {enabled: true}
    search_result.citations: {enabled: true}
    tool_result.status: failed
  honoured: >
    max_tokens messages model output_config stop_sequences stream system thinking thread tool_choice tools
    messages[user] messages[assistant] messages[system] user.content assistant.content system.content system.clear_at
    system.output_config system[text] content[text] content[document] content[search_result] content[thinking]
    content[tool_use] content[tool_result] content[tool_reference] content[tool_addition] content[tool_removal]
    text.text text.data document.source document.context document.title source[text] source[content] content.content
    search_result.content search_result.source search_result.title thinking.thinking thinking.signature tool_use.id
    tool_use.input tool_use.name tool_result.tool_use_id tool_result.content tool_result.is_error tool_result.status
    tool_reference.tool_name tool_reference.name tool_addition.tool tool_removal.tool tool[tool_reference]
    tool[tool_definition] tool_definition.definition output_config.effort output_config.format format[json_schema]
    json_schema.schema thinking[disabled] thinking[adaptive] tool_choice[auto] tool_choice[any]
    tool_choice[tool] tool_choice[none] auto.disable_parallel_tool_use any.disable_parallel_tool_use
    tool.disable_parallel_tool_use tool.name tools[custom] tools[bash_*] tools[text_editor_*] tools[memory_*]
    definition[custom] definition[bash_*] definition[text_editor_*] definition[memory_*] custom.name custom.description
    custom.input_schema custom.allowed_callers custom.defer_loading custom.input_examples custom.strict
    input_schema[object] object.properties object.required bash_*.name bash_*.allowed_callers bash_*.defer_loading
    bash_*.input_examples bash_*.strict text_editor_*.name text_editor_*.allowed_callers text_editor_*.defer_loading
    text_editor_*.input_examples text_editor_*.strict memory_*.name memory_*.allowed_callers memory_*.defer_loading
    memory_*.input_examples memory_*.strict text_editor_*.max_characters
  accepted: >
    billing_policy cache_control *.cache_control fallback_credit_token inference_geo metadata service_tier speed betas
    user_profile_id workspace_id thread[create] text.citations text.media_type tool_use.caller tool_use.toolset_name
    tool_result.toolset_name custom.eager_input_streaming adaptive.display
    adaptive.block_binding
  noticed: >
    context_management diagnostics fallbacks resumption server_timeout_minutes output_config.task_budget
    thinking[enabled] thinking[between_tools] document.citations search_result.citations
  refused: >
    compaction container mcp_servers thread[continue] content[image] content[redacted_thinking] content[browser_state]
    content[server_tool_use] content[web_search_tool_result] content[web_fetch_tool_result] content[advisor_tool_result]
    content[code_execution_tool_result] content[bash_code_execution_tool_result]
    content[text_editor_code_execution_tool_result] content[tool_search_tool_result] content[mcp_tool_use]
    content[mcp_tool_result] content[mcp_tool_listing] content[container_upload] content[compaction] content[fallback]
    source[base64] source[url] source[file] tool[mcp_tool_reference] tool[mcp_toolset_reference] tools[code_execution_*]
    tools[browser_*] tools[computer_*] tools[web_search_*] tools[web_fetch_*] tools[advisor_*] tools[tool_search_*]
    tools[mcp_toolset] tools[wait_*] definition[code_execution_*] definition[browser_*] definition[computer_*]
    definition[web_search_*] definition[web_fetch_*] definition[advisor_*] definition[tool_search_*]
    definition[mcp_toolset] definition[wait_*]
