"""One run's view of the store: the scores that are missing, and the records of those that are stored."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fdd.evaluation.corruptions import Condition
from fdd.evaluation.data.samples import Sample
from fdd.evaluation.keys import ScoreKeys
from fdd.evaluation.scoring import Scorer, WorkUnit
from fdd.evaluation.store import PREVIEWS_FIELD, Store
from fdd.runtime.prefetch import batch_by_size

MAX_CONDITIONS_PER_UNIT = 20


class Records:
    """Scores by sample index, method name and condition. The first sample's have previews, for the report."""

    def __init__(self, scorer: Scorer, samples: Sequence[Sample], store: Store) -> None:
        self.scorer = scorer
        self.samples = samples
        self.store = store
        self.keys = ScoreKeys(scorer, samples)

    def find_missing_units(self, conditions: Sequence[Condition]) -> Iterator[WorkUnit]:
        """Yield work units for the scores that the store does not have."""
        methods = [method.name for method in self.scorer.methods]
        for index in range(len(self.samples)):
            yield from self._make_units(index, conditions, methods, with_previews=index == 0)

    def get_records(self, method: str, condition: Condition) -> list[dict[str, Any]]:
        """Return each sample's record."""
        return [
            self.store[self.keys.compute_key(index, condition, method, with_previews=index == 0)]
            for index in range(len(self.samples))
        ]

    def load_previews(self, method: str, condition: Condition, index: int = 0) -> Mapping[str, str]:
        """Return the previews of the sample at `index` by name, after rendering them if they are not stored."""
        for scores in self.scorer(self._make_units(index, [condition], [method], with_previews=True)):
            self.store.add(scores)
        return self.store[self.keys.compute_key(index, condition, method, with_previews=True)][PREVIEWS_FIELD]

    def _make_units(
        self, index: int, conditions: Sequence[Condition], methods: Sequence[str], with_previews: bool
    ) -> Iterator[WorkUnit]:
        missing_keys = {
            condition: {
                method: key
                for method in methods
                if (key := self.keys.compute_key(index, condition, method, with_previews)) not in self.store
            }
            for condition in conditions
        }
        for group in batch_by_size(filter(missing_keys.get, conditions), lambda _: 1, MAX_CONDITIONS_PER_UNIT):
            keys = {condition: missing_keys[condition] for condition in group}
            yield WorkUnit(self.samples[index], keys, with_previews)
