"""Every setting of a run. docs/configuration.md lists them, and a test keeps the two in step."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rllib_lite.arguments.credentials import hide_credentials, refuse_credentials
from rllib_lite.config.agreement import check_agreement
from rllib_lite.config.algorithms import (
    AlgorithmSettings,
    PPOSettings,
    UncheckedSettings,
    algorithm_class,
    refuse_settings_of_others,
    settings_class,
)
from rllib_lite.config.defaults import (
    DEFAULT_GROUP_SIZE,
    DEFAULT_GROUPS,
    unset_keys,
    value_at,
    with_values,
)
from rllib_lite.config.environment import NO_ENVIRONMENT, EnvConfig
from rllib_lite.config.evaluation import EvaluationConfig, StopConfig
from rllib_lite.config.filtering import FilterConfig
from rllib_lite.config.kinds import Operating, Steering
from rllib_lite.config.language import FailedReward, LanguageConfig, with_language_defaults
from rllib_lite.config.offline import OfflineConfig
from rllib_lite.config.section import NAME_PATTERN, Section, Texts, Widths, named_or_imported
from rllib_lite.import_strings import is_import_string
from rllib_lite.migrations import CONFIG_VERSION

LONGEST_EPISODE = 10_000
"""Where an episode that is played to its end is cut off, if nothing else limits it."""
STORED = "stored"
"""The context in which the config of a stored run is validated."""


class RolloutConfig(Section):
    mode: Literal["steps", "groups"] = "steps"
    """Collect a fixed number of steps, or groups of whole episodes that share a reset seed."""
    workers: int = Field(1, ge=0)
    """Collector processes. 0 collects in the flow's own process, where a debugger reaches."""
    envs: int = Field(8, ge=1)
    """Environments stepped side by side, over all collectors together."""
    steps: int = Field(128, ge=1)
    """Steps per environment and iteration, in steps mode."""
    groups: int = Field(DEFAULT_GROUPS, ge=1)
    """Groups per round, in groups mode."""
    group_size: int = Field(DEFAULT_GROUP_SIZE, ge=1)
    """Episodes per group, in groups mode."""
    overlap: bool = False
    """Collect the next batch while this one is trained on, with weights one version behind."""

    def policy_version(self, iteration: int) -> int:
        """The checkpoint whose weights collect the batch of `iteration`."""
        return max(iteration - 1 - self.overlap, 0)


class ModelConfig(Section):
    id: str | None = None
    """Your own nn.Module as module:Class, in place of the built-in network."""
    kwargs: dict[str, JsonValue] = Field({})
    """Keyword arguments for that module."""
    hidden: Widths = (64, 64)
    """Widths of the hidden layers. Actor and critic each have their own."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The function between layers."""
    channels: Widths = (16, 32, 32)
    """Filters in each layer of the CNN that images go through. [] flattens images instead."""
    cnn: Literal["small", "nature"] = "small"
    """nature is the CNN of Mnih et al. (2015) for Atari, in place of one with those channels."""
    memory: Literal["lstm", "gru"] | None = None
    """lstm or gru puts a recurrent core before the hidden layers."""
    memory_size: int = Field(64, ge=1)
    """Cells in that core."""
    initial_log_std: float = Field(0.0, ge=-20, le=5)
    """Log of the starting standard deviation of Box actions."""
    normalize_observations: bool = True
    """Standardise every Box but images by its running mean and variance. With `model.id` it is off
    by default, and only for floats."""

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        if self.id is None and self.kwargs:
            raise ValueError("model.kwargs go to a model of your own; set model.id too")
        if self.id is not None and not is_import_string(self.id):
            raise ValueError(f"model.id is {self.id!r}; give module:Class, such as my_models:Net")
        if self.cnn == "nature" and self.channels != type(self).model_fields["channels"].default:
            raise ValueError(
                "model.cnn is nature, whose filters are fixed; leave model.channels out"
            )
        for name in ("hidden", "activation", "channels", "cnn", "memory", "memory_size"):
            if self.id and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"model.{name} shapes the built-in network, which model.id replaces; leave "
                    "it out, and give your model its arguments in model.kwargs"
                )
        return self


class DynamicsConfig(Section):
    train_policy_on: Literal["imagined", "real", "nothing"] = "imagined"
    """Which rollouts the policy learns from. With nothing, only the dynamics are learned."""
    members: int = Field(5, ge=1)
    """Networks in the ensemble."""
    hidden: Widths = (64, 64)
    """Widths of each member's hidden layers."""
    history: int = Field(200, ge=1)
    """The ensemble is fitted to the batches of this many latest iterations."""
    validation_share: float = Field(0.2, gt=0, lt=1)
    """The share of episodes that fitting is judged on and never trained on."""
    max_epochs: Steering[int] = Field(20, ge=1)
    """Most passes over those batches in one iteration."""
    patience: Steering[int] = Field(3, ge=1)
    """Fitting stops after this many passes in a row that do not lower the validation loss."""
    minibatch_size: Steering[int] = Field(256, ge=1)
    """Most steps in one update of the ensemble."""
    learning_rate: Steering[float] = Field(2e-3, gt=0)
    """Adam's step size at the start of each fit. It halves after a pass that did not help."""
    rollouts: Steering[int] = Field(400, ge=1)
    """Imagined rollouts in each iteration. Each branches from a real observation."""
    horizon: Steering[int] = Field(10, ge=1)
    """Most steps in an imagined rollout."""


class LearnerConfig(Section):
    workers: int = Field(1, ge=0)
    """Learner processes, which share out each minibatch. 0 trains in the flow's own process."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU for each learner if the cluster has enough, else the CPU."""
    bf16: bool = False
    """Run the network under bfloat16 autocast while training."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Most steps in one forward pass. Saves memory; the update stays the same."""
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads per learner. By default its share of the cores that the run began on, at most
    8, or one for very small updates."""
    fast_path: bool = True
    """Use compiled kernels, CUDA graphs and shared prefixes where they apply. false computes
    everything in plain torch, where a debugger reaches."""


class StorageConfig(Section):
    keep_checkpoints: int = Field(3, ge=1)
    """How many of the latest checkpoints to keep. Pinned ones are kept as well."""
    keep_rollouts: int | None = Field(None, ge=1)
    """Keep the batches of only this many latest iterations. null keeps all."""
    compression: Literal["auto", "zstd", "none"] = "auto"
    """auto compresses batches in which an observation has 1,024 values or more, such as images."""


class FaultsConfig(Section):
    retries: int = Field(4, ge=0, le=50)
    """How often a failed stage is tried again."""
    backoff_seconds: float = Field(0.5, ge=0)
    """The wait before the first retry. It doubles each time, up to a minute."""
    provision_seconds: float = Field(600, gt=0)
    """Deadline for the cluster and its workers to start."""
    collect_seconds: float = Field(1800, gt=0)
    """Deadline for one collection. Past it the workers count as frozen and are replaced."""
    train_seconds: float = Field(1800, gt=0)
    """Deadline for one filtering or one iteration's updates."""
    evaluate_seconds: float = Field(1800, gt=0)
    """Deadline for one worker to play one chunk of an evaluation."""


class KubeRayConfig(Section):
    image: str = Field(min_length=1)
    """An image with this Python, Ray and rllib-lite, and with the environment."""
    volume_claim: str | None = Field(None, min_length=1)
    """A ReadWriteMany PersistentVolumeClaim that holds the run directory, unless a bucket does."""
    mount_path: str = "/runs"
    """Where the flow's own machine, and so every node, mounts that volume."""
    nodes: int = Field(1, ge=1)
    """Worker pods. `cluster.cpus` and `cluster.gpus` are shared out over them."""
    memory: str | None = Field(None, pattern=r"^\d+(\.\d+)?[MGT]i?$")
    """Of each worker pod, such as 16Gi. By default the template's."""
    node_selector: dict[str, str] = Field({})
    """Labels that the pods' nodes must have."""
    tolerations: tuple[dict[str, JsonValue], ...] = ()
    """The pods' tolerations, as Kubernetes writes them."""
    service_account: str | None = None
    """That of the pods."""
    secrets: Texts = ()
    """Names of Secrets whose keys become the pods' variables, such as the `AWS_*` ones."""
    image_pull_secrets: Texts = ()
    """Names of Secrets for the image's registry."""
    token_auth: bool = True
    """Have the operator put the cluster behind a token. Needs KubeRay 1.5.1 or later. Without
    one, anyone who reaches the head can run code there."""
    namespace: str = "default"
    """Where the RayCluster is created."""
    context: str | None = None
    """A context of the kubeconfig. By default the current one, or the pod's service account."""
    template: str | None = None
    """A RayCluster manifest to use instead of infra/raycluster.yaml."""


class ClusterConfig(Section):
    address: str | None = Field(None, min_length=1)
    """A running Ray to attach to: host:port, auto, or ray://host:port."""
    cpus: int | None = Field(None, ge=1, le=100_000)
    """CPUs of a cluster that the run starts itself. By default enough for its workers."""
    gpus: int | None = Field(None, ge=0)
    """GPUs of a cluster that the run starts itself. By default those that an embedded Ray
    finds; on KubeRay, one for each learner if `learner.device` is cuda."""
    kuberay: KubeRayConfig | None = None
    """Create the cluster on Kubernetes."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.address and self.kuberay:
            raise ValueError("cluster.address and cluster.kuberay are both set; leave one out")
        return self


class Config(Section):
    """The settings of one run."""

    version: Operating[int] = Field(CONFIG_VERSION, ge=1, le=CONFIG_VERSION)
    """The version of the config format."""
    name: Operating[str] = Field("run", pattern=NAME_PATTERN)
    """Names the flow run and the default run directory. By default the recipe or file name."""
    seed: int = Field(0, ge=0)
    """Every random number of the run derives from this."""
    iterations: Operating[int] = Field(100, ge=0)
    """How many times to collect and train. Raise it to extend a finished run. 0 only scores the
    first weights."""
    env: EnvConfig
    """The environment."""
    rollout: RolloutConfig = RolloutConfig()
    """What one iteration collects."""
    offline: OfflineConfig | None = None
    """Logged steps or example conversations to learn from, in place of collecting any."""
    filter: FilterConfig | None = None
    """Which groups to train on. null keeps all."""
    model: ModelConfig = ModelConfig()
    """The policy's network."""
    language: LanguageConfig | None = None
    """A language model in place of that network."""
    algorithm: SerializeAsAny[AlgorithmSettings] = PPOSettings()
    """The update."""
    dynamics: DynamicsConfig | None = None
    """A learned model of the environment (DYNA). null learns none."""
    learner: Operating[LearnerConfig] = LearnerConfig()
    """Where the update runs."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """When and how the policy is scored."""
    stop: Operating[StopConfig] = StopConfig()
    """When to finish before `iterations` are done."""
    storage: Operating[StorageConfig] = StorageConfig()
    """What the run directory keeps."""
    faults: Operating[FaultsConfig] = FaultsConfig()
    """Retries and deadlines."""
    cluster: Operating[ClusterConfig] = ClusterConfig()
    """Which Ray to use."""
    loggers: Operating[tuple[str, ...]] = ()
    """Where else each iteration's metrics go: tensorboard, mlflow, wandb or module:callable."""

    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    """The value of each setting that the user left unset, by its dotted key."""

    def __eq__(self, other: object) -> bool:
        """By the settings' values, whether the user set them or not."""
        return isinstance(other, Config) and dict(self) == dict(other)

    def unset(self) -> list[str]:
        """The dotted keys that the user left unset, and whose values a run may therefore choose."""
        settings = self.model_dump(mode="json")
        return [key for key, value in self._defaults.items() if value_at(settings, key) == value]

    def given(self) -> dict[str, Any]:
        """The settings as JSON, less those that are `unset`."""
        return with_values(self.model_dump(mode="json"), dict.fromkeys(self.unset(), ...))

    def leave_unset(self, keys: Iterable[str]) -> None:
        """Have the present values of `keys` count as defaults. For whoever makes the config."""
        settings = self.model_dump(mode="json")
        self._defaults = {key: value_at(settings, key) for key in keys}

    @property
    def can_evaluate(self) -> bool:
        return self.evaluation.env.applied_to(self.env).exists

    @property
    def is_off_policy(self) -> bool:
        """Whether batches come from other probabilities than the learner's own."""
        return self.rollout.overlap or bool(self.language and self.language.is_served)

    @property
    def failed_reward(self) -> FailedReward:
        """What an episode scores if it fails. Only a language model's are kept when they do."""
        return self.language.failed_reward if self.language else "lowest"

    @property
    def base_model(self) -> str | None:
        """The name or the folder of a pretrained model that the run builds on."""
        return self.language.model if self.language else None

    def algorithm_class(self) -> type:
        return algorithm_class(self.algorithm.type, for_language=bool(self.language))

    @model_validator(mode="wrap")
    @classmethod
    def _with_defaults(
        cls, given: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(given, Mapping) or info.context == STORED:
            return validate(given)
        config = validate(_with_defaults_that_suit(given))
        config.leave_unset(unset_keys(config, given))
        return config

    @field_validator(
        "algorithm", mode="before", json_schema_input_type=PPOSettings | UncheckedSettings
    )
    @classmethod
    def _suits_its_type(cls, value: object, info: ValidationInfo) -> AlgorithmSettings:
        if isinstance(value, AlgorithmSettings):
            return value
        chosen = settings_class(value, may_import=info.context != STORED)
        refuse_settings_of_others(value, chosen)
        return chosen.model_validate(value)

    @field_validator("loggers", mode="before")
    @classmethod
    def _are_loggers(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        for name in names if isinstance(names, list | tuple) else ():
            named_or_imported(str(name), ["tensorboard", "mlflow", "wandb"])
        return names

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_agreement(self)
        return self

    @model_validator(mode="after")
    def _keeps_secrets(self, info: ValidationInfo) -> Self:
        settings = self.model_dump(mode="json")
        if info.context != STORED:
            refuse_credentials(settings)
        hide_credentials(settings)
        return self


def _with_defaults_that_suit(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the defaults that its algorithm and its kind of run have for other sections."""
    algorithm = given.get("algorithm")
    kind = (
        type(algorithm) if isinstance(algorithm, AlgorithmSettings) else settings_class(algorithm)
    )
    suitable = dict(kind.suits_language if given.get("language") else kind.suits)
    settings = with_language_defaults(given, kind) if given.get("language") else dict(given)
    if "iterations" in suitable:
        settings.setdefault("iterations", suitable.pop("iterations"))
    if given.get("offline"):
        settings["env"] = settings.get("env") or {"id": NO_ENVIRONMENT}
        if given.get("filter"):
            suitable["filter"] = {"metric": "reward"}
    for name, defaults in suitable.items():
        section = settings.get(name, {})
        if not isinstance(section, Mapping) or section.get("id"):
            continue
        workers = section.get("workers")
        if "envs" in defaults and isinstance(workers, int):
            defaults = {**defaults, "envs": max(defaults["envs"], workers)}
        settings[name] = {**defaults, **section}
    return settings
