"""A whole study from one plan: its tables, curves, models and checks in shared rounds, and its report."""

from thinwire.study.conduct import conduct
from thinwire.study.node import Node, read_node
from thinwire.study.parts import Part
from thinwire.study.plan import Plan
from thinwire.study.result import StudyResult

__all__ = ["Node", "Part", "Plan", "StudyResult", "conduct", "read_node"]
