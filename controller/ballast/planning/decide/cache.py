"""What one decision leaves for the next."""

from ballast.model.memo import Memo
from ballast.planning.decide.clusters.assess import Assessments
from ballast.planning.decide.memory.readings import Evidence, Lesson
from ballast.planning.headroom import Losses


class Cache:
    """One decision at a time may use it."""

    def __init__(self) -> None:
        self.assessments = Assessments()
        self.lessons = Memo[Evidence, Lesson]()
        self.losses = Losses()
