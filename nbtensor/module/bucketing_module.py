"""BucketingModule: a graph for each length of input, all on one set of parameters."""

from __future__ import annotations

import logging
import numbers
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor import model
from nbtensor import ndarray as nd
from nbtensor import symbol as sym
from nbtensor.core.array import Tensor
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath, read_together
from nbtensor.module.arguments import Contexts, GroupContexts, Log, Shapes
from nbtensor.module.base_module import Given, RowIds
from nbtensor.module.executor_group import ExecutorGroup, WholeStep
from nbtensor.module.inputs import as_array, as_names, named_arrays, resized
from nbtensor.module.module import Module
from nbtensor.module.parameters import Buffers, Parameters, Slot, Workspace
from nbtensor.module.trainable import Trainable
from nbtensor.name import NameManager
from nbtensor.symbol import Symbol
from nbtensor.symbol.symbol import GradReq

if TYPE_CHECKING:
    from nbtensor.monitor import Monitor


class BucketingModule(Trainable):
    """`sym_gen(bucket_key)` returns `(symbol, data_names, label_names)`; a batch's `bucket_key` picks the graph.

    Buckets share parameters and gradients by name. A parameter that the default bucket lacks gets its
    value when its bucket is first met: from `set_params` if that was given one, else from the initializer.
    The other arguments and the methods are those of `Module`.
    """

    def __init__(
        self,
        sym_gen: Callable[[Any], Any],
        default_bucket_key: Hashable = None,
        logger: Log = logging,
        context: Contexts = None,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: GroupContexts = None,
        compression_params: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(logger, context, work_load_list, group2ctxs, compression_params)
        if not callable(sym_gen):
            raise WrongType(f"sym_gen must be a function of the bucket key, not {sym_gen!r}")
        if default_bucket_key is None:
            raise InvalidArgument("BucketingModule needs a default_bucket_key")
        self._sym_gen, self._default_bucket_key, self._curr_bucket_key = sym_gen, default_bucket_key, default_bucket_key
        self._fixed, self._states = (
            as_names(fixed_param_names, "fixed_param_names"),
            as_names(state_names, "state_names"),
        )
        self._grad_req: GradReq = "write"
        self._monitors: list[Monitor] = []
        # Symbols that were loaded, and are used in place of those from `sym_gen`.
        self._saved_symbols: Mapping[Any, Symbol] = {}
        self._buckets: dict[Hashable, Module] = {}
        self._curr_module = self._new_module(default_bucket_key)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_monitors": []}

    def _new_module(self, key: Hashable) -> Module:
        with NameManager():  # every bucket numbers its unnamed layers alike
            generated = self._sym_gen(key)
        if not isinstance(generated, tuple | list) or len(generated) != 3 or not isinstance(generated[0], Symbol):
            raise WrongType(f"sym_gen must return (symbol, data_names, label_names), not {generated!r}")
        symbol, fixed, states = self._saved_symbols.get(key, generated[0]), self._fixed, self._states
        if key != self._default_bucket_key:
            arguments = symbol.list_arguments()
            fixed, states = ([name for name in names if name in arguments] for names in (fixed, states))
        options = self._context, self._work_loads, fixed, states, self._group2ctxs
        return Module(symbol, generated[1], generated[2], self.logger, *options)

    @property
    def _current(self) -> Module:
        return self._curr_module

    @property
    def _slots(self) -> Mapping[str, Slot]:
        return self._parameters.slots

    @property
    def symbol(self) -> Symbol:
        """The symbol of the current bucket."""
        return self._curr_module.symbol

    # ---- buckets

    def bind(
        self,
        data_shapes: Shapes,
        label_shapes: Shapes = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: None = None,
        grad_req: GradReq = "write",
    ) -> None:
        """Bind the default bucket. The flags and `grad_req` also hold for every bucket that follows."""
        if shared_module is not None:
            raise InvalidArgument("a BucketingModule cannot have a shared_module")
        default = self._buckets.get(self._default_bucket_key)
        if default and self._stays_bound(default, for_training, inputs_need_grad, force_rebind, None, grad_req):
            default.reshape(data_shapes, label_shapes)
            return
        module = self._new_module(self._default_bucket_key)
        if isinstance(grad_req, list | tuple):  # the buckets' arguments may come in other orders
            grad_req = module._roles.requests(grad_req, [], False)
        parameters, options = self._parameters or Parameters(self._context), (for_training, inputs_need_grad, grad_req)
        group = module._first_group(parameters, Buffers(), Workspace(), data_shapes, label_shapes, *options)
        loaded = (self._arg_params or {}, self._aux_params or {})
        module._adopt(group, self._first_values(group), for_training, inputs_need_grad)
        self._parameters, self._buffers = parameters, module._buffers
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        self._grad_req, self._buckets = dict(grad_req) if isinstance(grad_req, Mapping) else grad_req, {}
        self._enter(self._default_bucket_key, module)
        self._curr_module, self._curr_bucket_key = module, self._default_bucket_key
        parameters.waiting |= self._kept_extras(self._extras({**loaded[0], **loaded[1]}), *loaded, True)
        self._arg_params = self._aux_params = None

    def _enter(self, key: Hashable, module: Module) -> None:
        self._buckets[key] = module
        for monitor in self._monitors:
            module.install_monitor(monitor)

    def _bucket(self, key: Hashable, data_shapes: Shapes, label_shapes: Shapes) -> Module:
        if key not in self._buckets:
            module, flags = self._new_module(key), (self.for_training, self.inputs_need_grad)
            memory = self._parameters, self._buffers, self._curr_module._exec_group.binding.workspace
            group = module._first_group(*memory, data_shapes, label_shapes, *flags, self._grad_req)
            module._adopt(group, self._first_values(group), *flags)
            self._enter(key, module)
        return self._buckets[key]

    def switch_bucket(self, bucket_key: Hashable, data_shapes: Shapes, label_shapes: Shapes = None) -> None:
        """Make a bucket current, and bind it to these shapes if it is new."""
        self._require("switch_bucket", params=False)
        self._curr_module, self._curr_bucket_key = self._bucket(bucket_key, data_shapes, label_shapes), bucket_key

    def _bucket_of(self, batch: Any) -> tuple[Hashable, Module]:
        batch = batch[0] if isinstance(batch, list) and batch else batch
        key = getattr(batch, "bucket_key", None)
        if key is None:
            raise InvalidArgument("a BucketingModule needs a DataBatch with a bucket_key")
        if key in self._buckets:
            return key, self._buckets[key]
        default = self._buckets[self._default_bucket_key]._exec_group
        data = batch.provide_data or resized(default.data_shapes, named_arrays(batch, "data", default.data_shapes))
        labels = batch.provide_label
        if not labels and batch.label and default.label_shapes:
            labels = resized(default.label_shapes, named_arrays(batch, "label", default.label_shapes))
        return key, self._bucket(key, data, labels)

    def prepare(self, data_batch: Any, sparse_row_id_fn: RowIds = None) -> None:
        """Bind the batch's bucket without making it current, then pull rows as `Module.prepare` does."""
        self._require("prepare")
        if data_batch is not None:
            self._bucket_of(data_batch)
        super().prepare(data_batch, sparse_row_id_fn)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Switch to the batch's bucket and compute its outputs."""
        self._require("forward")
        self._forward(data_batch, self.for_training if is_train is None else bool(is_train))

    def _forward(self, batch: Any, is_train: bool, step: WholeStep = None) -> None:
        key, module = self._bucket_of(batch)
        module._forward(batch, is_train, step)
        self._curr_module, self._curr_bucket_key = module, key

    def _rerun_without_padding(self, batch: Any) -> Any:
        return self._bucket_of(batch)[1]._rerun_without_padding(batch) if getattr(batch, "pad", None) else None

    def reshape(self, data_shapes: Shapes, label_shapes: Shapes = None) -> None:
        """Bind other input shapes for the current bucket."""
        self._require("reshape", params=False)
        self._curr_module.reshape(data_shapes, label_shapes)

    def install_monitor(self, mon: Monitor) -> None:
        """Let a `Monitor` watch every bucket."""
        self._require("install_monitor", params=False)
        self._monitors.append(mon)
        for module in self._buckets.values():
            module.install_monitor(mon)

    def _all_groups(self) -> list[ExecutorGroup]:
        return [group for module in self._buckets.values() for group in module._all_groups()]

    def _names_to_update(self) -> Sequence[str]:
        """Those of every bucket that has had a backward pass since the last update."""
        fresh = self._buffers.fresh
        return [name for name in self._slots if name in fresh] or super()._names_to_update()

    # ---- parameters and files

    def _kept_extras(
        self, names: list[str], arg_params: Given, aux_params: Given, allow_extra: bool
    ) -> dict[str, tuple[Tensor, bool]]:
        """Keep them, since a bucket that has not been met yet may have them."""
        given = {**(arg_params or {}), **(aux_params or {})}
        return {
            name: (as_array(given[name], f"the parameter {name!r}").copyto(cpu()), name in (aux_params or {}))
            for name in names
        }

    def get_params(self) -> tuple[model.Params, model.Params]:
        """Copies of the parameters of all buckets, with the values that wait for a bucket not yet met."""
        return super().get_params()

    def _collect_params(self, take: Callable[[Tensor], Tensor]) -> tuple[model.Params, model.Params]:
        groups = super()._collect_params(take)
        for name, (value, is_aux) in self._parameters.waiting.items() if self.binded else ():
            groups[is_aux][name] = take(value)
        return groups

    def save_checkpoint(
        self, prefix: FilePath, epoch: int, remove_amp_cast: bool = False, save_optimizer_states: bool = False
    ) -> None:
        """Write `PREFIX-EPOCH.params`, `PREFIX-KEY-symbol.json` for each bucket, and their keys in `PREFIX.buckets`."""
        self._require("save_checkpoint", optimizer=save_optimizer_states)

        def write_graphs() -> None:
            numbered = [key for key in self._buckets if isinstance(key, numbers.Integral)]
            for key in numbered:
                self._buckets[key].symbol.save(f"{os.fspath(prefix)}-{key}-symbol.json", remove_amp_cast)
            nd.save(f"{os.fspath(prefix)}.buckets", nd.array(numbered, dtype="int32"))

        self._write_checkpoint(prefix, epoch, save_optimizer_states, write_graphs)

    @staticmethod
    def load(
        prefix: FilePath,
        epoch: int,
        sym_gen: Any = None,
        default_bucket_key: Hashable = None,
        load_optimizer_states: bool = False,
        **kwargs: Any,
    ) -> BucketingModule:
        """A BucketingModule from `save_checkpoint`'s files. `sym_gen` gives the input names and any new bucket."""
        with read_together(model.checkpoint_file(prefix, epoch, "params")):
            keys = [int(key) for array in nd.load(f"{os.fspath(prefix)}.buckets") for key in array.asnumpy().flat]
            symbols = {key: sym.load(f"{os.fspath(prefix)}-{key}-symbol.json") for key in keys}
            module = BucketingModule.load_dict(symbols, sym_gen, default_bucket_key, **kwargs)
            module._preload(*model.load_params(prefix, epoch), is_disposable=True)
            if load_optimizer_states:
                module._preload_states(prefix, epoch)
        return module

    @staticmethod
    def load_dict(
        sym_dict: Mapping[Any, Symbol] | None = None,
        sym_gen: Any = None,
        default_bucket_key: Hashable = None,
        arg_params: Given = None,
        aux_params: Given = None,
        **kwargs: Any,
    ) -> BucketingModule:
        """`load` from the symbol of each bucket key, and dicts of parameters."""
        module = BucketingModule(sym_gen, default_bucket_key, **kwargs)
        module._saved_symbols = dict(sym_dict or {})
        module._preload(arg_params or {}, aux_params or {})
        return module
