"""A Trainer's parameters across the ranks of an MPI job."""

import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from nbtensor.context import current_context
from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor, leaf_of
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, spec_of
from nbtensor.gluon.hashed_weight import HashedWeight
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.changes import changes
from nbtensor.initializer.filling import Recipe
from nbtensor.kvstore.arguments import Key
from nbtensor.kvstore.distributed import DistributedStore
from nbtensor.kvstore.reduction import sum_over_ranks
from nbtensor.kvstore.sharding import Unavailable
from nbtensor.kvstore.world import READ, STEP
from nbtensor.ndarray.streamed import stream_into, streamed
from nbtensor.optimizer import Optimizer
from nbtensor.training.step import Gradients
from nbtensor_ops.backend import HostArray


def _is_table(param: Parameter) -> bool:
    return param.stype == param.grad_stype == ROW_SPARSE


class ParameterStore(DistributedStore):
    """A store whose values are the parameters' own arrays, so that a step copies nothing back."""

    def __init__(self, kind: str, params: Mapping[Key, Parameter], optimizer: Optimizer) -> None:
        for param in params.values():
            if CSR in (param.stype, param.grad_stype):
                raise InvalidArgument(f"a distributed kvstore cannot train the csr parameter {param.name!r}")
            if param._path is not None:
                raise InvalidArgument(f"a distributed kvstore cannot train {param.name!r}, which lives in a file")
        self._check_optimizer(optimizer, any(map(_is_table, params.values())))
        super().__init__(kind)
        self._params = params
        self._redrawn: set[Key] = set()  # initialized again since they were shared
        self._adoption = self._world.register(READ, self._serve_adoption)
        self._summing = self._world.register(STEP, self._serve_sums)
        self._summed_step = self._world.register(STEP, self._serve_summed_step)
        self._admission = self._world.register(READ, self._serve_ids)
        self._world.meet(f"a Trainer of {[(param.stype, param.dtype.name) for param in params.values()]}")
        self.set_optimizer(optimizer)
        self._serve_adoption(None)
        for param in params.values():
            param._share_drawn = weakref.WeakMethod(self._share_drawn)
            if isinstance(param, HashedWeight) and self._world.size > 1:
                param._share_ids = weakref.WeakMethod(self._share_ids)

    def _share_ids(self, param: Parameter, ids: HostArray) -> None:
        """Have every rank's copy of a hashed table count these ids, with those of the ranks that are here too."""
        self.adopt_new()
        self._world.ask(self._admission, ids, (next(int(at) for at, x in self._params.items() if x is param), 0))

    def _serve_ids(self, ids: HostArray | None, index: int, _: int) -> None:
        own, param = np.empty(0, np.int64) if ids is None else ids, cast(HashedWeight, self._params[index])
        joined = self._world.gather_rows(own, self._world.gather(np.array([len(own)]))[:, 0])
        if len(joined):
            param._admit(joined, param._map.held.find(joined)[0], lambda drawn: self._world.broadcast(drawn, 0))

    def _check_same_ids(self, param: HashedWeight) -> None:
        checksums = [zlib.crc32(array.data) for array in param._companions().values()]
        if np.ptp(self._world.gather(np.array(checksums)), axis=0).any():
            raise MXNetError(
                f"the ranks have different ids in the HashEmbedding {param.name!r}; create the Trainer before the "
                "first call in training mode, and give every rank the same file to load"
            )

    def _new_shapes(self) -> dict[Key, Shape]:
        """The parameters that have been given values, but not yet the same ones on every rank."""
        new = (index for index in self._params if index not in self._values or index in self._redrawn)
        return {index: self._params[index].shape for index in new if self._params[index]._arrays}

    def _share_drawn(self, param: Parameter) -> None:
        """Share the values that `param` has just drawn, before anything is computed with them."""
        if param._table is None:  # a table has been shared by now
            self._redrawn.update(index for index, known in self._params.items() if known is param)
            self._world.ask(self._adoption, None)

    def adopt_new(self) -> None:
        """Share the parameters that were given their first values without drawing them."""
        if len(self._values) < len(self._params) and self._new_shapes():
            self._world.ask(self._adoption, None)

    def _serve_adoption(self, _: None, *__: int) -> None:
        """Each new parameter takes the values of the first rank that has any."""
        offers = [dict(offer) for offer in self._world.gather_json(list(self._new_shapes().items()))]
        self._redrawn.clear()
        for index in sorted(set().union(*offers)):
            param, shapes = self._params[index], [tuple(offer[index]) for offer in offers if index in offer]
            if isinstance(param, HashedWeight):
                self._check_same_ids(param)
            if len(set(shapes)) > 1:
                raise InvalidArgument(f"the ranks disagree on the shape of the parameter {param.name!r}: {shapes}")
            if not param._arrays:
                spec = spec_of(shapes[0], param.dtype, DENSE, current_context())
                param._assign(streamed(spec, Recipe(spec.shape, spec.dtype, spec.ctx)), None, True)
            self._adopt(index, param, next(rank for rank, offer in enumerate(offers) if index in offer))

    def _adopt(self, index: Key, param: Parameter, root: int) -> None:
        first = param.list_data()[0]
        with Scope(False, None):
            if not _is_table(param):
                shared = self._replicated(first, root)
                self._check_gradient(param, shared)
                param._assign(shared, None, True)
            elif param._table is None and self._world.size > 1:
                param._table = self._shared(first, root)
                for array in param.list_data():
                    stream_into(array, Unavailable(param.name))
                changes.note_replaced_arrays()
        self._values[index] = param._table or first

    def _check_gradient(self, param: Parameter, shared: Tensor) -> None:
        """Raise on all ranks if one has a gradient waiting that it computed at other values than the `shared` ones."""
        is_waiting = any(leaf is not None and leaf.is_fresh for leaf in map(leaf_of, param.list_data()))
        differs = is_waiting and not np.array_equal(param.list_data()[0].asnumpy(), shared.asnumpy(), equal_nan=True)
        if self._world.gather(np.array([differs])).any():
            raise MXNetError(
                f"the ranks have computed gradients at different values of the parameter {param.name!r}; "
                "create the Trainer before the first backward pass, and give every rank the same values to load"
            )

    def _refresh(self) -> None:
        """`cast` and the like give a parameter new arrays."""
        for index in self._values:
            param = self._params[index]
            self._values[index] = param._table or next(iter(param._arrays.values()))

    def _serve_push(self, pushed: Gradients | None, *details: int) -> None:
        self._refresh()
        super()._serve_push(pushed, *details)

    def _arrays_of(self, key: Key) -> Sequence[Tensor]:
        param = self._params[key]
        return super()._arrays_of(key) if param._table else param.list_data()

    def step(self, grads: Gradients, is_summed: bool) -> None:
        """Update with the sum of every rank's `grads`, or if `is_summed` with those of the first rank that has any."""
        self.adopt_new()
        self._ask_for_step(self._summed_step if is_summed else self._step, grads)

    def _serve_summed_step(self, grads: Gradients | None, *_: int) -> None:
        first = self._world.gather(np.array([bool(grads)])).argmax()
        self._serve_push(grads if self.rank == first else None)

    def sums(self, grads: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """The sum of every rank's `grads`."""
        for param in self._params.values():
            if _is_table(param) and param.grad_req != "null":
                raise InvalidArgument(f"the gradient of {param.name!r} is summed only where its rows are; call step")
        self.adopt_new()
        return self._world.ask(self._summing, grads)

    def _serve_sums(self, grads: dict[Key, Tensor] | None, *_: int) -> dict[Key, Tensor]:
        self._refresh()
        return sum_over_ranks(self._world, self._values, grads or {})
