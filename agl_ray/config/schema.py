"""The config keys that all algorithms share, each with its default and its meaning."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    model_validator,
)

from agl_ray.types.errors import InputError
from agl_ray.types.statuses import Role, Until
from agl_ray.types.training import INTRINSIC

UNTIL_STOPPED = 1_000_000  # steps
UNASKED_MAX_TOKENS = 4096  # of a reply, if neither the agent nor the config sets a limit
MAX_SOURCES = 256
AGENT_KEYS = ("agent", "agent_config", "command")
WHOLE_KEYS = ("agent", "agent_config", "models")  # the other keys at the top are sections
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]

# The defaults that each `algorithm.variant` gives to other keys.
VARIANTS: dict[str, dict[str, Any]] = {
    "rloo": {"divide_by_std": False, "leave_one_out": True},
    "dr_grpo": {"divide_by_std": False, "aggregation": "fixed_length"},
    "dapo": {"aggregation": "token_mean", "clip_high": 0.28, "dual_clip": 10.0, "refill_rounds": 9},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "aggregation": "token_mean", "clip_low": 1.0, "clip_high": 4.0},
}
# The arguments of vLLM that are not the user's, each with the key that sets it, if any.
_OWN_ENGINE_ARGS = {
    "model": "model.name",
    "dtype": "model.precision",
    "enable_lora": "model.lora_rank",
    "max_model_len": "sampler.max_context",
    "tensor_parallel_size": "sampler.tensor_parallel",
    "gpu_memory_utilization": "sampler.gpu_memory",
    "mm_processor_kwargs": "images.processor",
    "data_parallel_size": "sampler.replicas",
    "pipeline_parallel_size": None,
    "distributed_executor_backend": None,
    "structured_outputs_config": None,
    "generation_config": None,
    "logprobs_mode": None,
    "enable_sleep_mode": None,
    "worker_extension_cls": None,
}


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return text


def _loss(name: str) -> str:
    if name not in ("clip", "gspo", "cispo", "dppo") and ":" not in name:
        raise ValueError("it is no loss of ours, and no module:attribute")
    return name


def _refill_rounds(rounds: int, others: ValidationInfo) -> int:
    if rounds and others.data.get("group_size") == 1:
        raise ValueError("a group of one never has unequal rewards; raise algorithm.group_size")
    return rounds


def _sequence_parallel(size: int, others: ValidationInfo) -> int:
    if others.data.get("ranks", size) % size:
        raise ValueError(f"it must divide learner.ranks, which is {others.data['ranks']}")
    if size > 1 and others.data.get("packing") == "flat":
        raise ValueError("only trees can be split; leave out learner.packing")
    return size


def _http_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError("it should be a URL such as http://127.0.0.1:4747")
    return text


def _engine_args(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & _OWN_ENGINE_ARGS.keys():
        key = _OWN_ENGINE_ARGS[name]
        raise ValueError(f"{name} comes from {key}" if key else f"training depends on {name}, so leave it out")
    return given


def _reward_weights(weights: dict[str, float]) -> dict[str, float]:
    if INTRINSIC in weights:
        raise ValueError(f"the weight of {INTRINSIC} is algorithm.intrinsic_coef")
    if not any(weights.values()):
        raise ValueError("no part has a weight other than 0, so every reward would be 0")
    return weights


def _as_typed(value: Any) -> Any:
    """Restores a command's argument as it was typed: YAML reads an unquoted 5 as a number, and {task} as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return str(value) if type(value) is int else value


Argument = Annotated[str, BeforeValidator(_as_typed)]
Arguments = Annotated[list[Argument], Field(min_length=1)]


def locate(name: str, folders: Sequence[Path]) -> Path | None:
    """The file or folder of that name in the first of `folders` that has one."""
    candidates = (folder / os.path.expanduser(name) for folder in folders)  # noqa: PTH111 (never raises)
    return next((path.resolve() for path in candidates if os.path.exists(path)), None)  # noqa: PTH110 (likewise)


def _absolute_if_local(name: str, info: ValidationInfo) -> str:
    return str(locate(name, (info.context or {}).get("folders", ())) or name)


LocalPath = Annotated[Text, AfterValidator(_absolute_if_local)]  # a path, or else a name on the hub


def _http_url_or_its_variable(text: str) -> str:
    """A run's config.yaml names the variable that a URL came from, since the URL may hold a key."""
    return text if "${oc.env:" in text else _http_url(text)


class Section(BaseModel):
    """A group of config keys. An unknown key is an error, and so is a value of another type."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class PolicyConfig(Section):
    """The model that is trained."""

    name: LocalPath
    """A Hugging Face hub name or folder, with a chat template and safetensors weights, or another run's folder."""
    step: Annotated[int, Field(ge=0)] | Literal["best"] | None = None
    """If `model.name` is a run: the step to start from, or `best`. Unset, its newest checkpoint."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The precision to compute in: `bf16`, `fp32`, or `auto` for bf16 where it is native. Master weights are fp32."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """Above 0, only LoRA adapters of this rank are trained, on the linear layers of the blocks."""
    lora_alpha: Positive = 32.0
    """The adapters' output is scaled by `lora_alpha / lora_rank`."""


class HostedModelConfig(Section):
    """A model that someone else serves."""

    hosted: Text  # its name in LiteLLM
    api_base: Annotated[Text, AfterValidator(_http_url_or_its_variable)] | None = None
    api_key_env: Text | None = None  # the name of a variable, since the config is written to the run folder


def _declaration(given: Any) -> Any:
    """Checked by hand, since a union's own errors would name each of its members."""
    if isinstance(given, dict):
        if "hosted" not in given or given.keys() - HostedModelConfig.model_fields.keys():
            raise ValueError("a hosted model takes `hosted`, and if need be `api_base` and `api_key_env`")
    elif not isinstance(given, HostedModelConfig) and given not in get_args(Role):
        raise ValueError("it should be policy, untrained, frozen, or a model such as {hosted: openai/gpt-4o}")
    return given


Declaration = Annotated[HostedModelConfig | Role, BeforeValidator(_declaration)]


class CommandConfig(Section):
    """An agent that is a command."""

    verifier: Arguments | None = None
    """The command that scores a command agent's work. The last line that it prints is the reward."""
    files: LocalPath | None = None
    """A folder whose contents each rollout of a command agent starts with."""
    env: dict[str, Argument] | None = None
    """More environment variables for the agent and its verifier."""
    fields: list[Text] | None = None
    """Fields of the task that the agent may read from `AGL_TASK_FILE`, besides those in its arguments."""


class SourceConfig(Section):
    """One of several named sets of tasks. Its last three keys mean what they do at the top of the config."""

    path: LocalPath | None = None
    seeds: Annotated[int, Field(ge=1, le=10**6)] | None = None  # in place of a path: that many tasks like {"seed": 7}
    weight: Annotated[float, Field(gt=0, le=1e9)] | None = None
    agent: Text | Arguments | None = None
    agent_config: dict[str, Any] | None = None
    command: CommandConfig = CommandConfig()

    @property
    def agent_keys(self) -> dict[str, Any]:
        return self.model_dump(include=set(AGENT_KEYS), exclude_defaults=True)

    @model_validator(mode="after")
    def _is_complete(self) -> "SourceConfig":
        if bool(self.path) == bool(self.seeds):
            raise ValueError("a source needs either a path, or a number of seeds for an agent that makes its own tasks")
        if self.agent_keys and not self.agent:
            raise ValueError("agent_config and command go with an agent, so name that in the source too")
        return self


def _sources(given: Any) -> Any:
    """A source may be given by its path alone, and null removes one."""
    for name in given:
        if name in SourceConfig.model_fields:
            raise ValueError("each source needs a name, as in {maths: {path: maths.jsonl, weight: 2}}")
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,64}", name)):
            raise ValueError(f"a source's name is text of up to 64 letters, digits, _ and -, unlike {name!r:.80}")
    kept = {name: each for name, each in given.items() if each is not None}
    return {name: {"path": each} if isinstance(each, str) else each for name, each in kept.items()}


Sources = Annotated[dict[str, SourceConfig], Field(min_length=1, max_length=MAX_SOURCES), BeforeValidator(_sources)]
Tasks = Annotated[
    Annotated[LocalPath, Tag("path")] | Annotated[Sources, Tag("sources")],
    Discriminator(lambda given: "sources" if isinstance(given, dict) else "path"),
]


class DataConfig(Section):
    """The tasks."""

    train: Tasks | None = None
    """The training tasks: a file, a hub name, or several named sources. `agl train` needs them."""
    val: Tasks | None = None
    """The validation tasks, likewise. Every validation runs all of them."""


class AlgorithmConfig(Section):
    """How rewards become updates."""

    defaults_of: ClassVar[dict[str, dict[str, Any]]] = VARIANTS  # `schema_with` adds those of each algorithm

    name: Text = "grpo"
    """`grpo`, `ppo`, `gigpo`, `empo2`, `sft`, `distill`, or your own `file.py:Class`. In Python the class sets it."""
    variant: Literal["rloo", "dr_grpo", "dapo", "gspo", "cispo"] | None = None
    """A preset that changes the defaults of the keys below: `rloo`, `dr_grpo`, `dapo`, `gspo` or `cispo`."""
    group_size: Annotated[int, Field(ge=1, le=1024)] = 4
    """Rollouts of each task in a step."""
    agent_match: Annotated[Text, AfterValidator(_pattern)] | None = None
    """A regular expression. Only the calls of agents whose name contains a match are trained on."""
    aggregation: Literal["rollout_mean", "token_mean", "rollout_sum", "token_sum", "fixed_length"] = "rollout_mean"
    """Over rollouts: `rollout_mean`, `rollout_sum`, `fixed_length`. Over tokens: `token_mean`, `token_sum`."""
    divide_by_std: bool = True
    """Whether advantages are divided by their group's standard deviation. GiGPO's default is false."""
    leave_one_out: bool = False
    """Whether a rollout's baseline is the mean of the others in its group."""
    refill_rounds: Annotated[int, Field(ge=0, le=100), AfterValidator(_refill_rounds)] = 0
    """Further batches that a step may sample, to replace the groups whose rewards are all equal."""
    intrinsic_coef: NonNegative = 1.0
    """The weight of a call's `intrinsic_reward`, such as a format penalty or EMPO2's novelty."""
    token_penalty: NonNegative = 0.0
    """In training, a rollout's reward is lowered by this for each token that it samples beyond `free_tokens`."""
    free_tokens: Annotated[int, Field(ge=0)] = 0
    """The tokens that a rollout may sample without a penalty."""
    turn_penalty: NonNegative = 0.0
    """In training, a rollout's reward is lowered by this for each turn after its first."""
    group_reward: Text | None = None
    """Scores a training group as a whole: `judge`, or your own function as `file.py:attribute`."""
    gamma: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The discount. PPO: for each sampled token. GiGPO: for each call, and 0.95 by default."""
    lam: Annotated[float, Field(ge=0, le=1)] = 1.0
    """PPO: GAE's lambda, for each sampled token."""
    advantage: Text | None = None
    """Your own advantage function, as `module:attribute` or `file.py:attribute`."""
    loss: Annotated[Text, AfterValidator(_loss)] = "clip"
    """`clip`, `gspo`, `cispo`, `dppo`, or your own function as `module:attribute` or `file.py:attribute`."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """The largest ratio that counts where the advantage is negative."""
    dppo_delta: Annotated[float, Field(gt=0, le=1)] = 0.2
    """DPPO: a token is not pushed further once its probability has moved this far from the sampler's."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The largest importance weight of a token that older weights sampled."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the starting model. Without LoRA it takes a second model."""
    kl_in_reward: bool = False
    """PPO: whether the KL term is taken from each token's reward, and not added to the loss."""
    off_policy_floor: Annotated[float, Field(lt=0)] | None = -5.0
    """A token is not trained on if its logprob after `train_messages` is below this."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""

    @classmethod
    def changed_defaults(cls, name: object, variant: object) -> dict[str, Any]:
        return cls.defaults_of.get(str(name).rpartition(":")[2], {}) | cls.defaults_of.get(str(variant), {})

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return cls.changed_defaults(given.get("name"), given.get("variant")) | given


class CriticConfig(Section):
    """The value function, for an algorithm that has one."""

    kind: Literal["head", "separate"] = "head"
    """PPO's value function is a linear `head` on the policy, or on a `separate` copy of the starting model."""
    lr: NonNegative = 1.0e-5
    """The learning rate of the head, and of a separate model."""
    clip: Positive = 0.5
    """The value loss is clipped where a prediction has moved further than this within a step."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The first steps, in which only the critic learns."""
    policy_share: NonNegative = 0.1
    """`head`: the weight of the value loss in the policy's own gradient."""


Url = Annotated[Text, AfterValidator(_http_url_or_its_variable)]


class TeacherConfig(Section):
    """The model that `distill` learns from."""

    name: LocalPath | None = None
    """A hub name or folder with the policy's vocabulary, or a model at `api_base`. Unset, the policy itself."""
    api_base: Url | None = None
    """The URL of an OpenAI-style server, up to `/v1`, whose completions can echo a prompt with its logprobs."""
    api_key_env: Text | None = None
    """The environment variable that has that server's key."""
    demonstration: Text | None = None
    """A field of the task, whose text the teacher sees before the prompt, and the student does not."""
    coef: Positive = 1.0
    """The weight of the teacher's logprob, less the sampler's, in each token's advantage."""
    reward_coef: NonNegative = 0.0
    """The weight of GRPO's advantage beside that. With 0, the agent need give no reward."""


class JudgeConfig(Section):
    """The model that scores a group, for `algorithm.group_reward: judge`."""

    model: Text | None = None
    """The judge's name in LiteLLM, such as `openai/gpt-4o`, or `hosted_vllm/NAME` with `api_base`."""
    api_base: Url | None = None
    """The URL of the judge's server, unless it is the vendor's own."""
    api_key_env: Text | None = None
    """The environment variable that has the judge's key. Unset, the vendor's usual one."""
    rubric: Text = "An episode is better the more fully and correctly it does what was asked, and the less it wastes."
    """What the judge is to look for."""


def _host(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?", text):
        raise ValueError("it should be a host in lower case, such as example.com or 127.0.0.1:8000")
    return text


class ImagesConfig(Section):
    """Images in prompts, for a model that sees."""

    processor: dict[str, Any] | None = None
    """Options of the model's image processor, such as `{do_image_splitting: false}`. Exports keep them."""
    train_tower: bool = False
    """Whether the vision tower and its connector are trained too. It cannot be combined with LoRA."""
    hosts: list[Annotated[str, AfterValidator(_host)]] = []
    """The hosts from which the proxy may fetch an image's URL, each with its port if the URL has one."""


class TrainConfig(Section):
    """Steps, the optimiser, validation and checkpoints."""

    steps: Count = 100
    """Rounds of sampling and learning. Raise it to continue a finished run. Unset, `agl serve` has no end."""
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 16
    """Tasks in a step."""
    shuffle: bool = True
    """Whether the tasks are shuffled anew for each epoch."""
    curriculum: bool = False
    """Whether tasks whose rollouts still differ are drawn more often, and the solved and the hopeless seldom."""
    mini_batches: Count = 1
    """A step's rollouts are split into this many optimiser updates."""
    epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many times a step goes through its mini-batches."""
    lr: NonNegative | None = None
    """AdamW's learning rate, at the peak of its schedule. By default it follows from the model's size and LoRA."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The learning rate rises in equal parts, and reaches `train.lr` in this step."""
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    """After the warm-up the rate stays `constant`, or falls until `train.steps`: by a `cosine`, or `linear`."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of `train.lr` towards which a schedule falls."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's second beta. The first is 0.9."""
    weight_decay: NonNegative = 0.01
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is scaled down to this norm."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """How many steps old a rollout's weights may be. Above 0, sampling overlaps training."""
    val_every: Annotated[int, Field(ge=0)] = 10
    """Steps between validations. Step 0 and the last step are always validated; 0 means only those."""
    val_samples: Annotated[int, Field(ge=1, le=1024)] = 1
    """Tries at each task in a validation. More of them narrow its interval."""
    patience: Count | None = None
    """The run stops early once this many validations in a row have not beaten the best."""
    target_reward: float | None = None
    """The run stops early once a validation scores this or more."""
    save_every: Annotated[int, Field(ge=0)] = 10
    """Steps between checkpoints. The last step and each new best are always saved; 0 means only those."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay on disk. The best validated one stays too."""


class SamplerConfig(Section):
    """The replicas that serve the policy."""

    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` is vLLM where there is a GPU and vLLM is installed, else torch."""
    replicas: Count = 1
    """How many copies of the model sample."""
    tensor_parallel: Count = 1
    """The GPUs of one node that each vLLM replica is split over."""
    weight_transfer: Literal["nccl", "files"] = "nccl"
    """`nccl` streams whole weights to the replicas, by gloo without GPUs. `files` needs no port between them."""
    engine_args: Annotated[dict[str, Any], AfterValidator(_engine_args)] | None = None
    """Further arguments of vLLM's engine, such as `{max_num_seqs: 256}`."""
    max_tokens: Count | None = None
    """The longest reply of the policy. Unset, the agent's own `max_tokens` holds, or 4,096 if it sends none."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt plus its reply. Unset, the model's own limit."""
    max_calls: Count = 4096
    """The most requests in flight at the proxy. Further ones get status 429."""
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0
    """The temperature of the calls that are trained on, whatever the agent asks for."""
    val_temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """For the policy in validation and `agl eval`; 0 is greedy. Unset, the agent's own, or 1 if it sends none."""
    share_gpus: bool | Literal["auto"] = "auto"
    """Whether replicas take turns with the learner on its GPUs. `auto` shares when there are too few for both."""
    gpu_memory: Annotated[float, Field(gt=0, lt=1)] = 0.8
    """The share of its GPU for a replica's weights and KV memory. On a CPU, the torch engine's KV gets a fifth."""

    def check_engine(self) -> None:
        if self.engine == "vllm" and not find_spec("vllm"):
            raise InputError("sampler.engine: vLLM is not installed. Install agl-ray[vllm], or choose torch.")

    def check_keys_for(self, engine: str) -> None:
        for key in ("tensor_parallel", "engine_args"):
            if engine != "vllm" and getattr(self, key) not in (1, None):
                raise InputError(f"sampler.{key}: that is only for vLLM. Set sampler.engine=vllm, or leave it out.")

    def engine_on(self, gpus: bool) -> Literal["vllm", "torch"]:
        if self.engine != "auto":
            return self.engine
        return "vllm" if gpus and find_spec("vllm") else "torch"


class LearnerConfig(Section):
    """The processes that compute gradients."""

    ranks: Count = 1
    """The learner's processes, among which FSDP shards the model. Each uses one GPU, where there are GPUs."""
    packing: Literal["tree", "flat"] = "tree"
    """`tree` computes a shared prefix once. `flat` shares only between the turns of one rollout."""
    pack_tokens: Count | None = None
    """The most tokens in a forward pass, unless one call is longer. `null` picks a size that fits in memory."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations to save memory. `auto` does so in just enough layers for each pack to fit."""
    sequence_parallel: Annotated[Count, AfterValidator(_sequence_parallel)] = 1
    """This many ranks split the tokens of each pack, so that longer episodes fit. It needs prefix trees."""
    offload_optimizer: bool = False
    """Keep the master weights, their gradient and AdamW's state in host memory, and update them there."""
    offload_activations: bool = False
    """Recompute every layer, and keep its input in host memory until the backward pass."""


class WorkersConfig(Section):
    """The processes that run the agent."""

    workers: Annotated[int, Field(ge=0)] = 2
    """Processes that run the agent. With 0, or without an agent, only outside runners do."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    """Rollouts in flight in each worker."""
    timeout_s: Positive = 600.0
    """Seconds that one attempt may take."""
    max_attempts: Count = 3
    """Tries for a rollout that fails through no fault of the model, as when its worker dies."""
    runtime_env: dict[str, Any] | None = None
    """A Ray runtime environment for the workers alone, such as `{pip: [...]}`."""
    failure_reward: float | None = None
    """The reward of an episode that fails. Unset, it is 0, or below every negative reward of its group."""
    reward_weights: Annotated[dict[Text, float], AfterValidator(_reward_weights)] | None = None
    """Weights by the name of a reward part. A reward that has any of these parts becomes their weighted sum."""


class SwarmConfig(Section):
    """How `agl serve` collects a batch from its clients."""

    batch_until: Until = "tasks"
    """A step waits for whole groups (`tasks`), any `episodes`, or groups of unequal rewards (`non_dummy_tasks`)."""
    max_episodes: Count = 1024
    """Episodes that may be open at once. A further claim waits."""
    quiet_s: Positive = 30.0
    """A step goes ahead with the whole groups that it has, once no episode has been open for this long."""


class StoreConfig(Section):
    """Where rollouts are kept."""

    url: Annotated[Text, AfterValidator(_http_url)] | None = None
    """An outside `agl store`. Unset, the store is `store.db` in the run folder."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port of the run's own store, for outside runners. Unset, any free one."""


class RunConfig(Section):
    """The run folder, logging and supervision."""

    dir: Text = "runs/default"
    """The run folder. The same folder again resumes the run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of tasks and each call's random numbers."""
    checkpoint_dir: Text | None = None
    """A folder for the checkpoints, in place of `checkpoints/` in the run folder. It may be on a shared file system."""
    checkpoint_url: Text | None = None
    """A folder or fsspec URL that gets a copy of each checkpoint. A run whose folder is lost resumes from it."""
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Any of `tensorboard`, `wandb` and `mlflow`. Each gets every step's metrics."""
    silence_s: Annotated[float, Field(ge=5)] = 60.0
    """A component that sends no heartbeat for this many seconds is restarted."""
    stall_s: Annotated[float, Field(ge=5)] = 1800.0
    """A component is restarted after this many seconds without progress: in starting, on one pack, save or reply."""


class Config(Section):
    """The whole tree. An algorithm adds its own keys in a subclass: see `schema_with`."""

    agent: Text | Arguments | None = None
    """`module:attribute`, `file.py:attribute`, or a command as a list. Left out when the agent is passed to `fit`."""
    agent_config: dict[str, Any] | None = None
    """If `agent` names a class, its one argument."""
    command: CommandConfig = CommandConfig()
    model: PolicyConfig
    models: dict[Text, Declaration] = {}
    """Further names that the agent calls. Each is `policy`, `untrained`, `frozen` or `{hosted: ...}`."""
    data: DataConfig | None = None
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    judge: JudgeConfig = JudgeConfig()
    images: ImagesConfig = ImagesConfig()
    train: TrainConfig = TrainConfig()
    sampler: SamplerConfig = SamplerConfig()
    learner: LearnerConfig = LearnerConfig()
    rollout: WorkersConfig = WorkersConfig()
    swarm: SwarmConfig = SwarmConfig()
    store: StoreConfig = StoreConfig()
    run: RunConfig = RunConfig()
    first_stage: dict[str, Any] | None = None
    """The keys that differ in a run that comes first, such as SFT. This run then starts from that one's best step."""

    def shared(self) -> "Config":
        """A copy without any algorithm's own keys, which a process can read without that algorithm's code."""
        return Config.model_validate(self.model_dump(), extra="ignore")

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each name under `models` that our own sampler answers."""
        return {name: role for name, role in self.models.items() if isinstance(role, str)}

    def sources(self, key: Literal["train", "val"]) -> dict[str, SourceConfig]:
        """Empty unless `data.train` or `data.val` names sources."""
        given = getattr(self.data, key, None)
        return given if isinstance(given, dict) else {}

    @property
    def sources_with_agents(self) -> dict[str, SourceConfig]:
        """An agent that a source names serves both the training and the validation tasks of that name."""
        named = [*self.sources("val").items(), *self.sources("train").items()]
        return {name: source for name, source in named if source.agent}

    @property
    def val_weights(self) -> dict[str, float]:
        """Each source's weight in the validation reward. Empty if none is given: every task then counts the same."""
        sources = self.sources("val")
        is_weighted = any(source.weight for source in sources.values())
        return {name: source.weight or 1.0 for name, source in sources.items()} if is_weighted else {}

    @property
    def has_frozen_model(self) -> bool:
        return "frozen" in self.models.values()

    @property
    def has_outside_runners(self) -> bool:
        return bool(self.store.url or self.store.port or self.rollout.workers == 0)
