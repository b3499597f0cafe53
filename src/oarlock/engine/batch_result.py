"""What one rank's passes over a batch have computed, before it is counted."""

from oarlock.engine.forward_backward import Metrics
from oarlock.metrics.accumulators import Accumulator, MetricTotals
from oarlock.metrics.values import Mean, PlainMean


class BatchResult:
    """The loss and the metrics of a batch. A batch that is run again gets a new one.

    Attributes:
        loss_total: The sum of the totals that have been backpropagated.
        loss_count: What this rank adds to the number that their gradient is to be divided by.
        metrics: The sums of what the task has returned.
        plain_metrics: The names of the metrics that the task has given as a fraction or a tensor,
            which are taken for means over the samples.

    The ranks of the tensor and context axes all compute the same metrics, so all but the first are
    duplicates.
    """

    def __init__(self, is_duplicate_rank: bool) -> None:
        self.loss_total = Accumulator()
        self.loss_count = Accumulator()
        self.metrics = MetricTotals()
        self.plain_metrics: set[str] = set()
        self._is_duplicate_rank = is_duplicate_rank

    def add_loss(self, loss: Mean) -> None:
        """Adds the loss of a pass, as it is backpropagated."""
        self.loss_total.add(loss.total)
        self.loss_count.add(loss.count)

    def add_metrics(self, metrics: Metrics) -> None:
        """Adds the metrics of a pass, and resets the torchmetrics objects among them."""
        self.metrics.add(metrics, self._is_duplicate_rank)
        for name, metric in metrics.items():
            if type(metric) is PlainMean and not isinstance(metric.value, int):
                self.plain_metrics.add(name)
