"""Every import path that the docs and recipes of a release have shown keeps working."""

import importlib

import pytest

import agl_ray

# docs/api.md says that each name is also at the path in its heading.
PATHS = {
    "trainer": "Trainer BackgroundRun",
    "execution": "ExecutionStrategy ClientServerExecutionStrategy SharedMemoryExecutionStrategy ThreadingEvent",
    "algorithm": "Algorithm FastAlgorithm algo Baseline APO GRPO PPO GiGPO EMPO2 SFT VERL",
    "algorithm.utils": "batch_iter_over_dataset with_store with_llm_proxy",
    "algorithm.tinker": "AGLDatasetBuilder Config Tinker main main_training_loop",
    "algorithm.tinker.algo": "Tinker",
    "algorithm.tinker.env": "AGLDatasetBuilder",
    "algorithm.tinker.train": "Config main main_training_loop",
    "litagent": "rollout llm_rollout prompt_rollout LitAgent FunctionalLitAgent CommandAgent run_command",
    "runner": "Runner LitAgentRunner",
    "tracer": "Tracer DummyTracer OtelTracer AgentOpsTracer get_active_tracer",
    "tracer.agentops": "AgentOpsTracer",
    "emitter": "emit_reward emit_message emit_object emit_annotation emit_exception emit_tips operation reward "
    "get_reward_value get_rewards_from_span is_reward_span find_reward_spans find_final_reward get_message_value "
    "get_object_value",
    "reward": "emit_reward reward get_reward_value is_reward_span find_reward_spans find_final_reward",
    "utils.otel": "make_link_attributes make_tag_attributes extract_links_from_attributes extract_tags_from_attributes "
    "query_linked_spans flatten_attributes unflatten_attributes filter_attributes filter_and_unflatten_attributes "
    "sanitize_attributes get_tracer_provider",
    "semconv": "AGL_ANNOTATION AGL_MESSAGE AGL_OBJECT AGL_EXCEPTION AGL_OPERATION AGL_REWARD AGL_VIRTUAL "
    "LightningResourceAttributes LightningSpanAttributes RewardAttributes LinkAttributes RewardPydanticModel "
    "LinkPydanticModel",
    "env_var": "LightningEnvVar resolve_bool_env_var resolve_int_env_var resolve_str_env_var",
    "adapter": "Adapter TraceAdapter OtelTraceAdapter TraceToTripletBase TracerTraceToTriplet LlmProxyTraceToTriplet "
    "TraceToMessages RewardMatchPolicy",
    "llm_proxy": "LLMProxy ModelConfig",
    "store": "LightningStore SqliteLightningStore InMemoryLightningStore LightningStoreThreaded LightningStoreServer "
    "LightningStoreClient",
    "store.base": "UNSET LightningStore",
    "store.memory": "InMemoryLightningStore",
    "store.client_server": "LightningStoreServer LightningStoreClient",
    "types": "Rollout AttemptedRollout EnqueueRolloutRequest RolloutConfig RolloutMode RolloutStatus RolloutRawResult "
    "Attempt AttemptStatus Worker WorkerStatus Span SpanCoreFields SpanContext TraceStatus Attributes Event Link "
    "OtelResource Triplet Dataset PaginatedResult Hook ExecutionEvent Resource ResourcesUpdate NamedResources LLM "
    "ProxyLLM PromptTemplate ResourceUnion TaskInput InputError RunError",
    "contrib": "EnvAgent EMPO2Agent ScienceWorld reset_memory EnvAgentLightningTrainer EnvAgentModeDaemon",
    "swarm": "SwarmClient SwarmStopped AgentJetJob Episode Task WorkflowOutput OpenaiBaseUrlAndApiKey "
    "PeriodicDrainThreadPoolExecutor RouterTaskReader AjetTaskReader JsonlDatasetFile JsonlTrainingFp",
}


@pytest.mark.parametrize("path", PATHS)
def test_each_name_is_at_its_documented_path(path):
    module = importlib.import_module(f"agl_ray.{path}")
    for name in PATHS[path].split():
        found = getattr(module, name)
        if name in agl_ray.__all__ and name != "reward":  # `agl_ray.reward` is a module too
            assert found is getattr(agl_ray, name)
