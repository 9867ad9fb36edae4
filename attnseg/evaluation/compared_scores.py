"""A model's scores together with a paired comparison against a second model."""

from dataclasses import dataclass, fields

from attnseg.evaluation.scores import Comparison, Scores, compare_scores


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ComparedScores(Scores):
    """The result of `attnseg.evaluate(..., compare=...)`."""

    baseline_name: str  # The path of the second model, as it was given.
    baseline: Scores  # The second model's scores on the same images.
    comparison: Comparison  # This model's mIoU minus the baseline's, with its interval.

    def format_comparison(self) -> list[str]:
        """Describe the baseline's scores and the difference.

        Returns:
            Two lines of text.
        """
        includes_training_images = bool(self.trained_on_count or self.baseline.trained_on_count)
        return [
            f"{self.baseline_name}: {self.baseline.format_summary()}",
            self.comparison.format_summary(includes_training_images),
        ]

    def format_summary(self) -> str:
        """Describe both models' scores and their difference.

        Returns:
            Three lines of text.
        """
        return "\n".join([super().format_summary(), *self.format_comparison()])

    def to_json(self, **extra_fields: object) -> str:
        """Serialize the scores, with the additional key "comparison".

        Args:
            **extra_fields: further JSON values, by key.

        Returns:
            The JSON text.
        """
        comparison = {
            "run": self.baseline_name,
            "miou": self.baseline.miou,
            "protocol": self.baseline.protocol,
            "difference": self.comparison.difference,
            "interval": self.comparison.interval,
            "verdict": self.comparison.verdict,
        }
        return super().to_json(comparison=comparison, **extra_fields)


def attach_comparison(scores: Scores, baseline: Scores, baseline_name: str) -> ComparedScores:
    """Compare two models with a paired bootstrap over images.

    Args:
        scores: the first model's scores.
        baseline: the second model's scores on the same images.
        baseline_name: identifies the second model in the output.

    Returns:
        `scores`, extended with the comparison.
    """
    return ComparedScores(
        **{field.name: getattr(scores, field.name) for field in fields(Scores)},
        baseline_name=baseline_name,
        baseline=baseline,
        comparison=compare_scores([(scores, baseline)]),
    )
