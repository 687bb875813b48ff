"""The order in which the cases of a batch are tried, and what becomes of one whose worker dies."""

from collections import Counter, deque
from collections.abc import Sequence

from monai_uq.cases.case import Case
from monai_uq.workflow.kills import KillMarks

# A case is also lost when the worker of another dies, so without a mark it takes several losses to suspect it.
_LOSSES_OF_A_SUSPECT = 3


class CaseQueue:
    """The cases that nobody has been given yet.

    Attributes:
        usual: in their order.
        suspects: those on which a process was killed. They go last, so that they cannot keep the others from being
            done, and one at a time, so that each has all the memory.
    """

    def __init__(self, cases: Sequence[Case], marks: KillMarks) -> None:
        self.marks, self._losses = marks, Counter[str]()
        self.usual, self.suspects = deque[Case](), deque[Case]()
        for case in cases:
            (self.suspects if marks.is_marked(case.name) else self.usual).append(case)

    def __len__(self) -> int:
        return len(self.usual) + len(self.suspects)

    def put_back(self, case: Case) -> None:
        """Queue a case that was given out and has not ended."""
        if self.marks.is_marked(case.name) or self._losses[case.name] >= _LOSSES_OF_A_SUSPECT:
            self.suspects.append(case)
        else:
            self.usual.appendleft(case)

    def note_loss(self, case: Case) -> int:
        """Count that a case was lost with a worker, and return how often it has been in this run."""
        self._losses[case.name] += 1
        return self._losses[case.name]
