"""The CUDA backend: the functions of `nbtensor_ops.backend.Backend`, on device buffers.

They act on the current device, so callers reach them through a `DeviceBackend`. Importing
this package loads neither Numba nor CuPy.
"""

from nbtensor_ops.cuda.channels import channel_affine, channel_moments, channel_sums
from nbtensor_ops.cuda.dense_products import pack_factor, packed_size, prepare_matmul
from nbtensor_ops.cuda.elementwise import (
    add_all,
    binary,
    prepare_binary,
    prepare_parametric,
    prepare_unary,
    prepare_with_number,
    scalar,
    select,
    unary,
)
from nbtensor_ops.cuda.library import matmul
from nbtensor_ops.cuda.lookup.along import (
    add_along,
    gather_along,
    gather_slices,
    one_hot,
    scatter_along,
    scatter_slices,
)
from nbtensor_ops.cuda.lookup.grouping import group, order_by_slot
from nbtensor_ops.cuda.lookup.indexing import (
    gather_rows,
    gather_wide_rows,
    nonzero_rows,
    put_rows,
    resolve_ids,
    resolve_known_ids,
    search,
)
from nbtensor_ops.cuda.lookup.ordering import argsort
from nbtensor_ops.cuda.lookup.quantized import decode_rows
from nbtensor_ops.cuda.memory import (
    arange,
    assign,
    broadcast,
    cast,
    cast_in_range,
    concatenate,
    copy,
    empty,
    fill,
    from_host,
    full,
    place_region,
    prepare_take_region,
    prepare_transpose,
    put_region,
    synchronize,
    take_region,
    to_host,
    transpose,
    zeros,
)
from nbtensor_ops.cuda.parts import prepare_join, prepare_pad, prepare_split
from nbtensor_ops.cuda.recurrent import recurrent_backward, recurrent_forward
from nbtensor_ops.cuda.reductions import arg_extreme, prepare_reduce, reduce, reduce_product, square_sums
from nbtensor_ops.cuda.row_norms import standardise_rows, standardise_rows_gradient
from nbtensor_ops.cuda.sampling import dropout_mask, sample
from nbtensor_ops.cuda.scans import running_totals
from nbtensor_ops.cuda.softmaxes import softmax, softmax_gradient
from nbtensor_ops.cuda.sparse.patterns import entry_rows, locate_entries, pattern_union
from nbtensor_ops.cuda.sparse.products import csr_dot, csr_transposed_dot, sampled_dot, sum_by_position
from nbtensor_ops.cuda.sparse.row_softmax import csr_softmax
from nbtensor_ops.cuda.sparse.rows import csr_rows, csr_times_csr, csr_to_dense, repeat_by_row
from nbtensor_ops.cuda.special_steps import langevin_step, step_lengths
from nbtensor_ops.cuda.unseen import draw_unseen, draw_unseen_by_gaps, draw_unseen_by_trials, weight_tree
from nbtensor_ops.cuda.updates import update, update_by_row
from nbtensor_ops.cuda.vision.convolution import convolve, convolve_transposed, convolve_weight_gradient
from nbtensor_ops.cuda.vision.pooling import gather_chosen, max_pool, scatter_chosen
from nbtensor_ops.cuda.workspace import empty_pool
