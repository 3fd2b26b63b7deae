"""A dense product with its epilogue: the library's GEMM, and then one pass over the result."""

from collections.abc import Callable

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.elementwise import unary
from nbtensor_ops.cuda.kernel import FLOATS, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, own_tasks, split
from nbtensor_ops.cuda.library import matmul
from nbtensor_ops.cuda.memory import copy
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.layout import Shape
from nbtensor_ops.products import NO_EPILOGUE, Epilogue, Product, stacked_shapes


@kernel(FLOATS)
def _finish(
    tasks: int, bias: Flat, columns: int, residual: Flat, has_residual: int, low: Real, high: Real, out: FlatOut
) -> None:
    """`columns` is 0 if there is no bias."""
    for i in own_tasks(tasks):
        value = out[i]
        if columns:
            value += bias[split(i, columns)[1]]
        if has_residual:
            value += residual[i]
        out[i] = low if value < low else high if value > high else value


def prepare_matmul(
    product: Product, dtype: DType, shape: Shape, epilogue: Epilogue = NO_EPILOGUE, is_packed: bool = False
) -> Callable[..., Buffer]:
    """As on the CPU. A packed factor is stored as any other is."""
    a_shape, b_shape = (sizes[product.stack == 1 :] for sizes in stacked_shapes(product))
    has_bias, has_residual, low, high, activation = epilogue
    is_linear = epilogue._replace(activation=None) != NO_EPILOGUE

    def multiply(a: Buffer, b: Buffer, *terms: Buffer) -> Buffer:
        out = matmul(a.reshape(a_shape), b.reshape(b_shape), product.transpose_a, product.transpose_b).reshape(shape)
        if is_linear:
            bias, residual = terms[0] if has_bias else out, terms[-1] if has_residual else out
            _finish[dtype](out.size, bias, product.columns * has_bias, residual, int(has_residual), low, high, out)
        return unary(activation, out) if activation else out

    return multiply


def packed_size(product: Product, dtype: DType) -> int:
    """Always 0, since cuBLAS reads a factor as it is stored."""
    return 0


def pack_factor(b: Buffer, depth: int, columns: int, transposed: bool) -> Buffer:
    """A flat copy of `b`."""
    return copy(b).reshape(b.size)
