"""`TAPPTeleprompter`: selects a prefix by the four rules and sets it on a program."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import dspy
from dspy.teleprompt import Teleprompter

from tapp_dspy.errors import TappError
from tapp_dspy.module import TAPP
from tapp_dspy.prefix.pools import PoolSource, load_pool
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.selection import SelectionConfig, select_prefix
from tapp_dspy.utils.dspy_compat import clear_compiled_flag, set_class

if TYPE_CHECKING:
    from tapp_dspy.teleprompt.search import Search


class TAPPTeleprompter(Teleprompter):
    """Sets a prefix on a program, with no model call and no labelled example of its task.

        compiled = TAPPTeleprompter(k=8, seed=1).compile(program, trainset=load_pool("superni"))
        converted = TAPPTeleprompter(convert=True).compile(stock_program)

    Args:
        k: The number of demonstrations.
        convert: Convert each plain `dspy.Predict` to a `TAPP`: all of them, or those inside the
            named submodules, such as `["route", "steps[0]"]`.
        search: Select several prefixes, and keep the one that scores best with the model.
        **settings: The other fields of `SelectionConfig`, such as `hold_out_categories`.
    """

    def __init__(
        self,
        k: int = 8,
        seed: int = 1,
        *,
        convert: bool | Collection[str] = False,
        search: Search | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.config = SelectionConfig.from_settings(k=k, seed=seed, **settings)
        self.search = search
        self.convert = [convert] if isinstance(convert, str) else convert

    def build(self, trainset: PoolSource = None) -> Prefix:
        """Return a prefix from `trainset`, a pool of other tasks that `load_pool` accepts."""
        if trainset is None and self.config == SelectionConfig() and not self.search:
            return Prefix.default()
        pool = load_pool(trainset)
        if len(pool.tasks) == 1 < self.config.k:
            raise TappError(
                f"The trainset holds one task, and a prefix needs {self.config.k} different ones: "
                "omit it to use the built-in pool, and pass labelled examples of your own "
                "task to dspy.LabeledFewShot."
            )
        select = self.search.run if self.search else select_prefix
        return select(pool, self.config)

    def compile[T: dspy.Module](self, student: T, *, trainset: PoolSource = None) -> T:
        """Return a copy of `student` in which every `TAPP` has the prefix from `trainset`."""
        program = _copy_program(student)
        for name, predictor in self._find_convertible(program).items():
            _convert_predictor(name, predictor)
        modules = _get_submodules(program, TAPP).values()
        if not modules:
            raise TappError(
                "The program has no TAPP module to set a prefix on: "
                "TAPPTeleprompter(convert=True) converts each dspy.Predict to one."
            )
        prefix = self.build(trainset)
        for module in modules:
            module.prefix = prefix
        for module in _get_submodules(program).values():
            if _get_submodules(module, TAPP):
                clear_compiled_flag(module)  # or saving the program would omit the prefix
        return program

    def _find_convertible(self, program: dspy.Module) -> dict[str, dspy.Predict]:
        modules = _get_submodules(program)
        # Conversion would discard the behaviour of a subclass.
        plain = {name: module for name, module in modules.items() if type(module) is dspy.Predict}
        if isinstance(self.convert, bool):
            return plain if self.convert else {}
        selected: dict[str, dspy.Predict] = {}
        for path in self.convert:
            inside = {name: module for name, module in plain.items() if _is_within(name, path)}
            if not inside:
                known = ", ".join(plain) or "none"
                raise TappError(f"`{path}` contains no dspy.Predict; the program has: {known}.")
            selected |= inside
        return selected


def _get_submodules(program: dspy.Module, module_type: type = dspy.Module) -> dict[str, Any]:
    """Return them by attribute path. Unlike `named_predictors`, this includes compiled ones."""
    modules = program.named_sub_modules(module_type)
    return {name.removeprefix("self."): module for name, module in modules}


def _is_within(name: str, ancestor: str) -> bool:
    return name == ancestor or name.startswith((f"{ancestor}.", f"{ancestor}["))


def _copy_program[T: dspy.Module](student: T) -> T:
    if not isinstance(student, dspy.Module):
        raise TappError(f"compile takes a dspy.Module, not a {type(student).__name__}.")
    program: T = student.deepcopy()
    originals = _get_submodules(student)
    for name, module in _get_submodules(program).items():
        original = originals.get(name, module)
        if module is originals.get(name):  # DSPy shares an object that it cannot copy
            raise TappError(
                f"`{name}` cannot be copied, so compiling would change the original: "
                "give the lock, client or file that it holds a __deepcopy__ method."
            )
        module.callbacks = list(original.callbacks)  # DSPy's deepcopy drops them
    return program


def _convert_predictor(name: str, predictor: dspy.Predict) -> None:
    """Convert `predictor` in place, which preserves its state and all references to it."""
    try:
        template = TAPP(predictor.signature)
    except TappError as error:
        raise TappError(
            f"The predictor `{name}` cannot be converted; to skip it, name the others in "
            f"convert=[...]. {error}"
        ) from error
    predictor.__dict__ = vars(template) | vars(predictor)
    set_class(predictor, TAPP)
