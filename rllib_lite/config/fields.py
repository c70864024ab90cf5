"""The top level of a config: its sections, and the few settings outside any section.

The fields are apart from `Config` in schema.py so that the checks in agreement.py can name their
type without an import circle. docs/configuration.md lists the settings, and a test checks that.
"""

from pydantic import Field, SerializeAsAny

from rllib_lite.config.kinds import Operating
from rllib_lite.config.section import NAME_PATTERN, Section
from rllib_lite.config.sections.algorithms import (
    AlgorithmSettings,
    PPOSettings,
    algorithm_class,
)
from rllib_lite.config.sections.cluster import ClusterConfig
from rllib_lite.config.sections.environment import EnvConfig
from rllib_lite.config.sections.evaluation import EvaluationConfig, StopConfig, Yardstick
from rllib_lite.config.sections.filtering import FilterConfig
from rllib_lite.config.sections.language import FailedReward, LanguageConfig
from rllib_lite.config.sections.model import DynamicsConfig, ModelConfig
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.config.sections.operation import FaultsConfig, LearnerConfig, StorageConfig
from rllib_lite.config.sections.rollout import RolloutConfig
from rllib_lite.migrations import CONFIG_VERSION


class ConfigFields(Section):
    """The fields of a `Config`, without its checks and defaults, which are in `schema.py`."""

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
    """A language model as the policy, in place of the network that `model` describes."""
    multi_agent: MultiAgentConfig | None = None
    """Who plays which agents of a PettingZoo environment. A run of one gets this by itself."""
    algorithm: SerializeAsAny[AlgorithmSettings] = PPOSettings()
    """The learning algorithm and its hyperparameters."""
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

    @property
    def can_evaluate(self) -> bool:
        """Whether there is an environment to evaluate in. An offline run may have none."""
        return self.evaluation.env.applied_to(self.env).exists

    @property
    def can_estimate(self) -> bool:
        """Whether the policy has no environment, and logged steps to be estimated from."""
        has_plain_steps = not self.language and not self.env.action_mask
        return bool(self.offline) and has_plain_steps and not self.can_evaluate

    @property
    def guesses_action_space(self) -> bool:
        """Whether nothing but the logged actions says which actions there are."""
        return self.can_estimate and not (self.offline and self.offline.action_space)

    @property
    def ends_with_estimate(self) -> bool:
        """Whether the run ends by estimating its policy from its logs."""
        return self.can_estimate and bool(self.offline and self.offline.estimate)

    @property
    def is_off_policy(self) -> bool:
        """Whether the policy that samples a batch differs from the one that is trained on it."""
        return self.rollout.overlap or bool(self.language and self.language.is_served)

    def computes_in_bfloat16(self, device: str) -> bool:
        """Whether the model runs in bfloat16 when it is trained on a `device` of this kind."""
        language = self.language
        # Rounding loses most of a small update, so a server and its learner must round alike.
        serves_all_weights = bool(language and language.is_served and not language.lora_rank)
        is_usual_on_a_gpu = self.learner.is_sharded or serves_all_weights
        return self.learner.bf16 or (device == "cuda" and is_usual_on_a_gpu)

    @property
    def is_competitive(self) -> bool:
        """Whether the policy is trained and scored against opponents."""
        return bool(self.multi_agent and self.multi_agent.opponents)

    @property
    def yardstick(self) -> Yardstick:
        """The settings that decide a periodic score. Scores compare only where these are equal."""
        if self.is_competitive and self.evaluation.baseline:  # It is one of the opponents.
            return self.evaluation.yardstick | {"baseline": self.evaluation.baseline}
        return self.evaluation.yardstick

    @property
    def failed_reward(self) -> FailedReward:
        """What a failed episode scores. Only a language run keeps episodes that fail."""
        return self.language.failed_reward if self.language else "lowest"

    @property
    def base_model(self) -> str | None:
        """The name or the folder of a pretrained model that the run builds on."""
        return self.language.model if self.language else None

    @property
    def default_space(self) -> dict[str, str]:
        """What a search varies unless it is told: the range of each dotted key."""
        space = self.algorithm.default_space()
        if self.language and space:  # Its runs are long, so few trials go to what matters most.
            space = {"learning_rate": self.language.learning_rate_range}
        return {f"algorithm.{name}": values for name, values in space.items()}

    def algorithm_class(self) -> type:
        """Import and return the class of the algorithm that `algorithm.type` names."""
        return algorithm_class(self.algorithm.type, for_language=bool(self.language))
