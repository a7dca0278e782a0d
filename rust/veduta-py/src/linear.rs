//! Bindings for matrix products and exemplar SVMs.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::prelude::*;
use veduta_kernels::matmul::{self, PackedMatrix};
use veduta_linear::{ExemplarSettings, fit_exemplar};

use crate::convert::{OrRaise, as_c_slice, as_matrix, as_rows, into_array};
use crate::pool;

type InputMatrix<'py> = PyReadonlyArray2<'py, f32>;
type OutputMatrix<'py> = Bound<'py, PyArray2<f32>>;

/// A packed right operand for repeated products, which run on the calling thread.
#[pyclass(frozen, name = "PackedMatrix", module = "veduta._native")]
pub struct PyPackedMatrix(PackedMatrix);

#[pymethods]
impl PyPackedMatrix {
    #[new]
    fn new(right: InputMatrix) -> PyResult<Self> {
        Ok(Self(PackedMatrix::new(as_matrix(&right)?)))
    }

    fn multiply<'py>(&self, py: Python<'py>, left: InputMatrix) -> PyResult<OutputMatrix<'py>> {
        as_rows(&left, self.0.depth())?;
        let left = as_matrix(&left)?;
        into_array(
            py,
            py.detach(|| self.0.multiply_to_vec(left)),
            [left.row_count(), self.0.column_count()],
        )
    }
}

#[pyfunction]
pub fn multiply_matrices<'py>(
    py: Python<'py>,
    left: InputMatrix,
    right: InputMatrix,
) -> PyResult<OutputMatrix<'py>> {
    let (left, right) = (as_matrix(&left)?, as_matrix(&right)?);
    let product = pool::run_in_pool(py, || matmul::matmul(left, right))?.or_raise()?;
    into_array(py, product, [left.row_count(), right.column_count()])
}

#[pyfunction]
pub fn compute_gram<'py>(py: Python<'py>, rows: InputMatrix) -> PyResult<OutputMatrix<'py>> {
    let rows = as_matrix(&rows)?;
    into_array(
        py,
        pool::run_in_pool(py, || matmul::compute_gram(rows))?,
        [rows.row_count(); 2],
    )
}

#[pyfunction]
pub fn compute_cosines<'py>(
    py: Python<'py>,
    table: PyReadonlyArray2<i8>,
    query: PyReadonlyArray1<i8>,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    if table.shape()[1] != query.len() || !(1..=1 << 16).contains(&query.len()) {
        return Err(PyValueError::new_err(format!(
            "query has {} values and the table has {} columns; they must be equal, and \
             from 1 to 65,536",
            query.len(),
            table.shape()[1]
        )));
    }
    let (table, query) = (as_c_slice(&table)?, as_c_slice(&query)?);
    Ok(py
        .detach(|| veduta_kernels::rows::compute_cosines(table, query))
        .into_pyarray(py))
}

/// Fits one detector for each pair of positive and negative row indices in `problems`. Returns
/// shape (problems, features + 1), with the bias in the last column.
#[pyfunction]
pub fn fit_exemplars<'py>(
    py: Python<'py>,
    table: InputMatrix,
    problems: Vec<[PyReadonlyArray1<usize>; 2]>,
    costs: [f64; 2],
    tolerance: f64,
) -> PyResult<OutputMatrix<'py>> {
    let row_length = table.shape()[1];
    let table_rows: Vec<&[f32]> = as_c_slice(&table)?.chunks(row_length.max(1)).collect();
    let select_rows = |indices| {
        let rows: Option<Vec<_>> = as_c_slice(indices)?
            .iter()
            .map(|&index: &usize| table_rows.get(index).copied())
            .collect();
        rows.ok_or_else(|| PyValueError::new_err("a row index is out of range"))
    };
    let problems = problems
        .iter()
        .map(|[positives, negatives]| Ok((select_rows(positives)?, select_rows(negatives)?)))
        .collect::<PyResult<Vec<_>>>()?;
    let settings = ExemplarSettings {
        positive_cost: costs[0],
        negative_cost: costs[1],
        tolerance,
    };
    let detectors = pool::run_monitored(py, None, |monitor| {
        problems
            .par_iter()
            .map(|(positives, negatives)| fit_exemplar(positives, negatives, settings, monitor))
            .collect::<Result<Vec<_>, _>>()
    })?;
    let values = detectors
        .or_raise()?
        .into_iter()
        .flat_map(|detector| detector.weights.into_iter().chain([detector.bias]));
    into_array(py, values.collect(), [problems.len(), row_length + 1])
}
