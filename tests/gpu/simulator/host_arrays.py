"""Shapes-only mode for the host, where NumPy would take minutes over a 7B model's weights.

Arrays that come from a file, a tensor or `np.empty` become Uniform. Work on a large one is done on
a single element, and large writes leave holes in the file. The device sees the same calls.
"""

import io
import math
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle

from tests.gpu.simulator.devices import shapes_only
from tests.gpu.simulator.faults import with_values

LARGE = 1 << 19  # Elements.
_empty, _fromfile, _contiguous, _open = np.empty, np.fromfile, np.ascontiguousarray, Path.open


def _skips(size):
    return size >= LARGE and shapes_only()


def uniform(shape, dtype, value=0):
    """In pages that are never touched."""
    if not _skips(math.prod(shape)):
        return np.full(shape, value, dtype).view(Uniform)
    array = np.broadcast_to(np.array(value, dtype), shape) if value else np.zeros(shape, dtype)
    return array.view(Uniform)


def _is_large(array):
    return isinstance(array, Uniform) and _skips(array.size)


def _is_list(index):
    return isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind == "i"


def _plain(value):
    return value.view(np.ndarray) if isinstance(value, Uniform) else value


def _corner(value):
    """One element, with as many axes."""
    is_array = isinstance(value, np.ndarray) and value.ndim
    return _plain(value)[(slice(1),) * value.ndim] if is_array else _plain(value)


def _like(corner, shape):
    return uniform(shape, corner.dtype, np.ravel(corner)[0])


def _wrapped(value):
    return value.view(Uniform) if type(value) is np.ndarray else value


class Uniform(np.ndarray):
    """If it is large, all its elements are taken to equal the first. If not, it is as any array."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        shape, function = _result_shape(ufunc, method, inputs, options), getattr(ufunc, method)
        if shape is None or not (_skips(math.prod(shape)) or any(map(_is_large, inputs))):
            options |= {"out": tuple(map(_plain, out))} if out else {}
            result = function(*map(_plain, inputs), **options)
            return out[0] if out and len(out) == 1 else _wrapped(result)
        if out:
            return out[0]
        corner = function(*map(_corner, inputs), **options)
        return _like(corner, shape) if shape else corner

    def __array_function__(self, function, types, arguments, options):
        arrays = [
            x for given in arguments for x in (given if type(given) in (list, tuple) else [given])
        ]
        grows = (
            function is np.repeat and np.isscalar(arguments[1]) and _skips(self.size * arguments[1])
        )
        if function in _FUNCTIONS and (grows or any(map(_is_large, arrays))):
            return _FUNCTIONS[function](*arguments, **options)
        return _wrapped(super().__array_function__(function, types, arguments, options))

    def __getitem__(self, index):
        if _is_large(index):  # A look-up in a table.
            return _like(_plain(self)[_corner(index)], index.shape + self.shape[1:])
        if _is_large(self) and type(index) is tuple and sum(map(_is_list, index)) == 1:
            index = tuple(slice(len(it)) if _is_list(it) else it for it in index)
        return super().__getitem__(index)

    def __setitem__(self, index, values):
        if not _is_large(self):
            super().__setitem__(index, values)

    def astype(self, dtype, *rest, **options):
        if not _is_large(self):
            return super().astype(dtype, *rest, **options)
        return _like(_corner(self).astype(dtype), self.shape)

    def copy(self, order="C"):
        return self.astype(self.dtype) if _is_large(self) else super().copy(order)

    def reshape(self, *shape, **options):
        if _is_large(self) and not self.flags.c_contiguous:
            return np.ndarray.reshape(self.copy(), *shape, **options)
        return super().reshape(*shape, **options)


def _result_shape(ufunc, method, inputs, options):
    shapes = [np.shape(_plain(x)) for x in inputs]
    if method == "reduce":
        (shape,), axis = shapes, options.get("axis", 0)
        axes = range(len(shape)) if axis is None else np.atleast_1d(axis) % max(1, len(shape))
        kept = [1 if at in axes else size for at, size in enumerate(shape)]
        return tuple(n for at, n in enumerate(kept) if options.get("keepdims") or at not in axes)
    if ufunc is np.matmul and min(map(len, shapes)) > 1:
        left, right = shapes
        return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    is_elementwise = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
    return np.broadcast_shapes(*shapes) if is_elementwise else None


def _resized(array, axis, size):
    shape = list(array.shape)
    shape[axis] = size
    return _like(_corner(array), shape)


def _pad(array, widths, *_, **__):
    added = np.broadcast_to(widths, (array.ndim, 2)).sum(1)
    return _like(_corner(array), tuple(added + array.shape))


def _stack(arrays, axis=0):
    return _resized(np.expand_dims(arrays[0], axis), axis, len(arrays))


_FUNCTIONS = {
    np.concatenate: lambda xs, axis=0: _resized(xs[0], axis, sum(x.shape[axis] for x in xs)),
    np.stack: _stack,
    np.pad: _pad,
    np.linalg.norm: lambda x, axis: np.abs(x).max(axis) * x.shape[axis] ** 0.5,
    np.repeat: lambda x, times, axis: _resized(x, axis, x.shape[axis] * times),
    np.searchsorted: lambda edges, x: _like(np.searchsorted(edges, _corner(x)), x.shape),
    np.empty_like: lambda x, dtype=None: uniform(x.shape, dtype or x.dtype),
}


class _SparseFile(io.FileIO):
    def write(self, data):
        size = memoryview(data).nbytes
        if not _skips(size // 2):
            return super().write(data)
        self.seek(size - 1, io.SEEK_CUR)
        return size - 1 + super().write(b"\0")


def _holds_weights(dtype):
    return np.dtype(dtype) not in (np.int32, np.int64, np.bool_, np.object_)


def _copying(dtype, size):
    """A large copy gives zeros. But shapes depend on indices, such as the experts picked."""
    is_index = str(dtype).endswith(("int32", "int64"))
    return with_values() if is_index and _skips(4 * size) else nullcontext()


@contextmanager
def uniform_weights():
    """In shapes-only mode, every large array of floats or bytes is zeros."""

    def empty(shape, dtype=float, *rest, **options):
        array = _empty(shape, dtype, *rest, **options)
        is_weight = _skips(array.size) and _holds_weights(dtype)
        return uniform(array.shape, dtype) if is_weight else array

    def fromfile(file, dtype=float, count=-1, **options):
        if _skips(count // 2) and _holds_weights(dtype):
            return uniform([count], dtype)
        return of_weights(_fromfile(file, dtype, count, **options))

    def contiguous(array, dtype=None):
        if _is_large(array):
            return array.astype(dtype or array.dtype)
        result = _contiguous(array, dtype)
        return _wrapped(result) if isinstance(array, Uniform) else result

    def of_weights(array):
        return _wrapped(array) if _holds_weights(array.dtype) else array

    def open_file(path, mode="r", *rest, **options):
        return _SparseFile(path, "w") if mode == "wb" else _open(path, mode, *rest, **options)

    def numpy(tensor, *rest):
        if tensor.place.is_cpu_place() and _skips(math.prod(tensor.shape)):
            dtype = to_numpy(paddle.empty([1], tensor.dtype, device="cpu")).dtype
            if _holds_weights(dtype):
                return uniform(tensor.shape, dtype)
        with _copying(tensor.dtype, math.prod(tensor.shape)):
            return of_weights(to_numpy(tensor, *rest))

    def tensor(data, *rest, **options):
        if not (_is_large(data) and paddle.get_device() == "cpu"):
            with _copying(getattr(data, "dtype", None), getattr(data, "size", 0)):
                return to_tensor(data, *rest, **options)
        corner = to_tensor(_corner(data), *rest, **options)
        return paddle.empty(data.shape, corner.dtype)

    def arange(*bounds, **options):
        """Its kernel finds its own shape, and so would run. One as long as a weight is no index."""
        is_long = len(bounds) == 1 and isinstance(bounds[0], int) and _skips(bounds[0] // 8)
        return paddle.zeros(bounds, **options) if is_long else to_range(*bounds, **options)

    to_range = paddle.arange
    to_numpy, to_tensor, from_dlpack = paddle.Tensor.numpy, paddle.to_tensor, np.from_dlpack
    replacements = [
        (np, "empty", empty),
        (np, "fromfile", fromfile),
        (np, "ascontiguousarray", contiguous),
        (np, "from_dlpack", lambda *given: of_weights(from_dlpack(*given))),
        (paddle.Tensor, "numpy", numpy),
        (paddle, "to_tensor", tensor),
        (paddle, "arange", arange),
        (Path, "open", open_file),
    ]
    with ExitStack() as undo:
        for replacement in replacements:
            undo.enter_context(patch.object(*replacement))
        yield
