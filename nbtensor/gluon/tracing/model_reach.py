"""The walk to the state that a function can read, with what is particular to blocks and parameters."""

from typing import Any

from nbtensor.core.array import Array
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.parameter import Parameter
from nbtensor.training.reading.name_uses import WHOLE, Use
from nbtensor.training.reading.origins import globals_of
from nbtensor.training.reading.reach import Reach

_INTERNALS = {"_changed_at", "_scope", "_children", "_reg_params", "_graphs", "_last_call"}


class ModelReach(Reach):
    """Also lists the `blocks`, which note the changes to their own attributes, and the `parameters`."""

    def _start(self) -> None:
        super()._start()
        self.blocks: dict[Block, str] = {}
        self.parameters: set[Parameter] = set()
        self._kinds: set[type] = set()

    def _visit_instance(self, value: Any, use: Use, name: str) -> None:
        if isinstance(value, Block):
            self._visit_block(value, name)
            keys = [key for key, item in vars(value).items() if not isinstance(item, Block | Parameter)]
        elif isinstance(value, Parameter):
            self.parameters.add(value)
            keys = [key for key in vars(value) if key[0] != "_"]
        else:
            return super()._visit_instance(value, use, name)
        self._objects_left += 1  # a model may be of any size
        keys = [key for key in self._read_among(keys, use) if key not in _INTERNALS]
        if self._bases_of(type(value))[0]:
            members = self._visit_class(type(value), use, value, name)
            keys += [key for key in members if not callable(getattr(type(value), key))]
        self._watch_attributes(value, vars(value), keys, use, name)

    def _visit_block(self, block: Block, name: str) -> None:
        if type(block) not in self._kinds:
            self._kinds.add(type(block))
            for base in type(block).__mro__:  # a model is the user's code wherever it is installed
                self._note_package(globals_of(base))
        self.blocks.setdefault(block, name)
        if block._forward_hooks or block._forward_pre_hooks or block._op_hook:
            self.obstacle = f"uses {name}, which has a hook"
        for key, part in (*block.params.items(), *block._children.items()):
            self._follow(part, {WHOLE}, f"{name}.{key}")
        for key, value in vars(block).items():
            # The layers keep the functions that they are given in private attributes.
            if isinstance(value, Array) or (callable(value) and (key[0] == "_" or key.endswith("forward"))):
                self._follow(value, {WHOLE}, f"{name}.{key}")
