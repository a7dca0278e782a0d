//! Conversions between NumPy arrays and slices, and from Rust errors to Python exceptions.

use numpy::ndarray::{Dimension, IntoDimension};
use numpy::prelude::*;
use numpy::{Element, PyArray, PyArray2, PyReadonlyArray, PyReadonlyArray2};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use veduta_kernels::matmul::Matrix;

/// Returns the values of a C-ordered array. `as_slice` alone would also accept Fortran order.
pub fn as_c_slice<'a, T: Element, D: Dimension>(
    array: &'a PyReadonlyArray<'_, T, D>,
) -> PyResult<&'a [T]> {
    if !array.is_c_contiguous() {
        return Err(PyValueError::new_err("expected a C-contiguous array"));
    }
    Ok(array.as_slice()?)
}

/// Views a matrix in C or Fortran order, so that a NumPy transpose costs nothing.
pub fn as_matrix<'a>(array: &'a PyReadonlyArray2<f32>) -> PyResult<Matrix<'a>> {
    let (values, shape) = (array.as_slice()?, array.shape());
    if array.is_c_contiguous() {
        return Matrix::new(values, shape[0], shape[1]).or_raise();
    }
    Matrix::new(values, shape[1], shape[0])
        .map(Matrix::transpose)
        .or_raise()
}

/// Returns the values of a C-ordered matrix, which must have rows of `length`.
pub fn as_rows<'a, T: Element>(array: &'a PyReadonlyArray2<T>, length: usize) -> PyResult<&'a [T]> {
    if array.shape()[1] != length {
        let message = format!("expected rows of {length} values, not {}", array.shape()[1]);
        return Err(PyValueError::new_err(message));
    }
    as_c_slice(array)
}

/// Moves `values` into a NumPy array of `shape`, without copying.
pub fn into_array<T: Element, S: IntoDimension>(
    py: Python<'_>,
    values: Vec<T>,
    shape: S,
) -> PyResult<Bound<'_, PyArray<T, S::Dim>>> {
    values.into_pyarray(py).reshape(shape)
}

/// Moves `boxes` into an array whose rows are left, top, right and bottom.
pub fn into_box_array(py: Python<'_>, boxes: Vec<[f32; 4]>) -> PyResult<Bound<'_, PyArray2<f32>>> {
    let count = boxes.len();
    into_array(py, boxes.into_flattened(), [count, 4])
}

/// Converts indices to NumPy's signed `intp`.
pub fn to_signed_indices(values: Vec<usize>) -> Vec<isize> {
    values.into_iter().map(|value| value as isize).collect()
}

/// A Rust error that converts to a Python exception.
pub trait Raisable {
    fn into_exception(self) -> PyErr;
}

impl Raisable for veduta_kernels::Error {
    fn into_exception(self) -> PyErr {
        PyValueError::new_err(self.to_string())
    }
}

impl Raisable for std::io::Error {
    /// Keeps `errno`, which selects the exception's subclass and the command line's hint.
    fn into_exception(self) -> PyErr {
        let text = self.to_string();
        match (self.raw_os_error(), text.rsplit_once(" (os error")) {
            (Some(errno), Some((cause, _))) => PyOSError::new_err((errno, cause.to_owned())),
            _ => self.into(),
        }
    }
}

impl Raisable for veduta_linear::Error {
    fn into_exception(self) -> PyErr {
        match self {
            Self::Compute(error) => error.into_exception(),
            Self::Io(error) => error.into_exception(),
        }
    }
}

impl Raisable for veduta::Error {
    fn into_exception(self) -> PyErr {
        match self {
            Self::Io(error) => error.into_exception(),
            Self::Network(error) => match error.downcast::<PyErr>() {
                Ok(exception) => *exception,
                Err(other) => PyValueError::new_err(other.to_string()),
            },
            other => PyValueError::new_err(other.to_string()),
        }
    }
}

/// Turns a Rust result into a Python one.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Raisable> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Raisable::into_exception)
    }
}
