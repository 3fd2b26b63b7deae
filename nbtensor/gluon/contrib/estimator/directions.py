"""Whether a monitored metric is better when it is higher or when it is lower."""

import re

from nbtensor import metric
from nbtensor.core.arguments import as_choice
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.contrib.estimator.events import WrongSetting
from nbtensor.metric import EvalMetric

_HIGHER = re.compile(
    r"acc|accuracy|f\d*|fbeta|fscore|(roc|pr)?auc|auroc|auprc|mcc|pcc|pearsonr?|spearmanr?|correlation|recall|"
    r"precision|sensitivity|specificity|n?dcg|map|ap|mrr|hits?|hitrate|hr|m?iou|jaccard|bleu|rouge|psnr|ssim|r2|kappa"
)
_LOWER = re.compile(r"\w*loss|err|errors?|mae|mape|r?mse|r?msle|nll|ce|crossentropy|perplexity|ppl|wer|cer")
# With one of these, a name may mean the opposite of its other words.
_NEGATING = re.compile(r"neg|negative|negated|minus|inverse|inv|not")

_CLASS_SIGNS = {
    **dict.fromkeys((metric.Accuracy, metric.TopKAccuracy, metric.F1, metric.MCC, metric.PCC), 1),
    **dict.fromkeys((metric.PearsonCorrelation, metric.AUC, metric.RecallAtK, metric.NDCG), 1),
    **dict.fromkeys((metric.Loss, metric.MAE, metric.MSE, metric.RMSE, metric.Perplexity, metric.CrossEntropy), -1),
    **dict.fromkeys((metric.NegativeLogLikelihood, metric.LogLoss), -1),
}


def _signs_in(name: str) -> set[int]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).lower()
    words = re.findall(r"[a-z0-9]+", re.sub(r"cross.entropy", "ce", spaced))
    words += [word.rstrip("0123456789") for word in words]
    signs = {sign for sign, pattern in ((1, _HIGHER), (-1, _LOWER)) if any(map(pattern.fullmatch, words))}
    is_negated = any(map(_NEGATING.fullmatch, words)) or re.search(r"(^|\s)1?\s*-", name)
    return {1, -1} if signs and is_negated else signs


def direction(monitor: EvalMetric | None, mode: str) -> int:
    """1 if higher values of the metric `monitor` are better, else -1."""
    if not isinstance(monitor, EvalMetric) or isinstance(monitor, metric.CompositeEvalMetric):
        raise WrongSetting(f"monitor must be one of the estimator's train_metrics or val_metrics, not {monitor!r}")
    if as_choice(mode, "mode", ("auto", "min", "max")) != "auto":
        return 1 if mode == "max" else -1
    if type(monitor) in _CLASS_SIGNS:
        return _CLASS_SIGNS[type(monitor)]
    # A subclass may compute anything, so its names count for more than its base.
    inherited = {sign for kind, sign in _CLASS_SIGNS.items() if isinstance(monitor, kind)}
    signs = (_signs_in(monitor.name) | _signs_in(type(monitor).__name__)) or inherited
    if len(signs) != 1:
        raise InvalidArgument(
            f"mode='auto' cannot tell whether a higher {monitor.name!r} is better; pass mode='max' or mode='min'"
        )
    return signs.pop()
