"""Remembers what each class of module was found to compute, for as long as the assumptions behind that hold."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from opdock.integrations import patching
from opdock.integrations.transformers import numerics
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute

Match = Callable[[Any, Any, Assumptions], Any]  # from a module and its own class; or it raises NoMatch


class Verdict:
    """The `result` of a match, or the `reason` why there is none."""

    def __init__(self, match: Match, module: Any) -> None:
        self.stock, self._assumptions = patching.own_class(module), Assumptions()
        self._assumptions.watch(attribute(self.stock, "forward"))
        self.result: Any = None
        self.reason = ""
        try:
            with numerics.undisturbed():
                self.result = match(module, self.stock, self._assumptions)
        except NoMatch as error:
            self.reason = str(error)
        self._holds, self._holds_when_traced = self._assumptions.test(), self._assumptions.traced_test()

    def is_for(self, module: Any) -> bool:
        try:
            return self._assumptions.has_same_traits(module) and self._holds(module)
        except AttributeError:  # it lacks something that another had
            return False

    def why_not_now(self, module: Any) -> str:
        """Why this call must run the stock code, or an empty string."""
        if patching.under_users_mode(module):
            return "it is called under a function or dispatch mode that may change its ops"
        if is_dynamo_compiling():
            return "" if self._holds_when_traced(module) else "its code or one of its attributes has changed"
        return "" if self._holds(module) else f"{self._assumptions.what_changed(module)} has changed"


class Verdicts:
    def __init__(self, match: Match) -> None:
        self.all: list[Verdict] = []
        self._match = match
        self._by_class: dict[type, list[int]] = {}

    def position_of(self, module: Any) -> int:
        """Of its verdict in `all`. Unlike the verdict, that is a constant to Dynamo."""
        positions = self._by_class.setdefault(patching.own_class(module), [])
        for position in reversed(positions):
            if self.all[position].is_for(module):
                return position
        self.all.append(verdict := Verdict(self._match, module))
        positions.append(position := self.all.index(verdict))
        return position
